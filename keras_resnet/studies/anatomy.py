"""Studies of trained models: responses, lesion and paths."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.config.study import ModelStudySettings
from keras_resnet.console import progress
from keras_resnet.data.class_names import model_labels
from keras_resnet.data.dataset import Dataset, digest
from keras_resnet.data.decoded import centre_views
from keras_resnet.data.parallel import in_batches
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.inference.evaluate import scored_split
from keras_resnet.models.names import Place
from keras_resnet.pretrained.surgery import moved, removable_blocks
from keras_resnet.pretrained.weights import Weights
from keras_resnet.reports.figures import Panel
from keras_resnet.studies.instruments import Switchboard, layer_responses
from keras_resnet.studies.notebook import notebook

GRADIENT_IMAGES = 64
# At most this many counts of blocks are tried, evenly spread.
MAX_COUNTS = 20


@dataclass(frozen=True)
class Specimen:
    """A model with the images that it is studied on."""

    weights: Weights
    images: np.ndarray
    labels: np.ndarray
    labels_are_own: bool

    @classmethod
    def of(cls, weights: Weights, data: Dataset, count: int, seed: int) -> "Specimen":
        images, split = centre_views(scored_split(data)[1].sample(count, seed), weights.preprocessing)
        try:
            return cls(weights, images, model_labels(data, split, weights.class_names), False)
        except UserError:
            if len(weights.class_names) != 1000:
                raise
        # Few people have ImageNet at hand. On other photos, the whole model's answers stand in for labels.
        whole = KerasClassifier(weights.model(), weights.class_names, weights.preprocessing)
        batches = in_batches(images, whole.batch_size)
        return cls(weights, images, np.concatenate([whole.probabilities(batch) for batch in batches]).argmax(1), True)

    def identity(self) -> dict[str, Any]:
        return {
            "model": self.weights.source,
            "weights": digest(self.weights.tensors["logits"][0].tobytes()),
            "images": len(self.images),
            "data": digest(self.images.tobytes()),
            "labels": "the whole model's own answers" if self.labels_are_own else "the data's",
        }


def responses(specimens: Sequence[Specimen], folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    named = {f"{n}: {each.weights.architecture.name}": each for n, each in enumerate(specimens, 1)}
    with notebook(folder, "responses", {name: each.identity() for name, each in named.items()}) as book:
        found = {name: book.once(name, partial(_responses, each)) for name, each in named.items()}
        panels = [
            Panel("3x3 layer", label, {n: (range(1, len(r) + 1), [x[key] for x in r]) for n, r in found.items()}, log)
            for label, key, log in (("output deviation", "deviation", False), ("gradient norm", "gradient_norm", True))
        ]
        rows = [{"model": name, **row} for name, layers in found.items() for row in layers]
        return book.conclude(
            rows, panels, "In the paper, residual nets respond less than plain ones, and less with depth."
        )


def _responses(specimen: Specimen) -> list[dict[str, Any]]:
    return layer_responses(
        specimen.weights.model(), specimen.images[:GRADIENT_IMAGES], specimen.labels[:GRADIENT_IMAGES]
    )


def lesion(specimen: Specimen, folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    weights, rng = specimen.weights, np.random.default_rng(settings.seed)
    removable, model = removable_blocks(weights), weights.model()
    board = Switchboard(model)
    pairs = [pair for pair in itertools.combinations(removable, 2) if pair[0][0] == pair[1][0]]
    # Each trial: its kind, its place on the figure's axis, the blocks dropped, and the blocks moved.
    trials: list[tuple[str, int, list[Place], dict[Place, Place]]] = [("whole", 0, [], {})]
    trials += [("drop one", number, [place], {}) for number, place in enumerate(board.gates, 1)]
    for count, _ in itertools.product(_counts(1, len(removable)), range(settings.samples)):
        trials.append(("drop several", count, [removable[i] for i in rng.permutation(len(removable))[:count]], {}))
        if pairs and count <= len(removable) // 2:
            trials.append(("swap", count, [], _swaps([pairs[i] for i in rng.integers(len(pairs), size=count)])))

    def error(dropped: list[Place], moves: dict[Place, Place]) -> float:
        moved(weights, moves).load_into(model, head=True)
        return board.without(dropped, specimen.images, specimen.labels)["error"]

    with notebook(folder, "lesion", specimen.identity() | dict(settings)) as book:
        rows: list[dict[str, Any]] = []
        with progress("Lesions", len(trials), "lesion") as bar:
            for kind, at, dropped, moves in trials:
                blocks = " ".join(
                    [*map(_name, sorted(dropped)), *(f"{_name(a)}>{_name(b)}" for a, b in sorted(moves.items()))]
                )
                found = book.once(blocks or "whole", partial(error, dropped, moves))
                rows.append({"lesion": kind, "at": at, "blocks": blocks, "error": found})
                bar.update()

        def line(*kinds: str) -> tuple[list[int], list[float]]:
            places = sorted({row["at"] for row in rows if row["lesion"] in kinds})
            return places, [
                100 * np.mean([r["error"] for r in rows if r["lesion"] in kinds and r["at"] == at]) for at in places
            ]

        whole = ([1, len(board.gates)], [100 * rows[0]["error"]] * 2)
        panels = [
            Panel("block whose branch is dropped", "error, %", {"one dropped": line("drop one"), "whole model": whole}),
            Panel("blocks dropped", "mean error, %", {"": line("whole", "drop several")}),
            Panel("swaps within a stage", "mean error, %", {"": line("whole", "swap")}),
        ]
        reading = "Veit et al. found that one block hardly matters unless it downsamples, and error rises smoothly."
        return book.conclude(rows, panels[: 3 if pairs else 2], reading)


def paths(specimen: Specimen, folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    architecture = specimen.weights.architecture
    if architecture.shortcut == "none" or architecture.merge != "add":
        raise UserError(f"{specimen.weights.source} adds no shortcuts, so it has one path. Use a residual net.")
    board, rng = Switchboard(specimen.weights.model()), np.random.default_rng(settings.seed)
    places, batch = list(board.gates), (specimen.images[:GRADIENT_IMAGES], specimen.labels[:GRADIENT_IMAGES])

    def mean_norm(draws: list[np.ndarray]) -> float:
        norms = [np.linalg.norm(board.path_gradient([places[i] for i in draw], *batch).astype(float)) for draw in draws]
        return float(np.mean(norms))

    with notebook(folder, "paths", specimen.identity() | dict(settings)) as book:
        rows: list[dict[str, Any]] = []
        lengths = range(len(places) + 1) if len(places) <= 60 else _counts(0, len(places))
        with progress("Path lengths", len(lengths), "length") as bar:
            for length in lengths:
                count = math.comb(len(places), length)
                draws = [rng.permutation(len(places))[:length] for _ in range(min(count, settings.samples))]
                norm = book.once(str(length), partial(mean_norm, draws))
                rows.append({"length": length, "paths": float(count), "gradient": norm, "total_gradient": count * norm})
                bar.update()
        titles = {"paths": "number of paths", "gradient": "gradient norm per path", "total_gradient": "their product"}
        panels = [
            Panel(
                "path length, in branches", title, {"": (list(lengths), [row[key] for row in rows])}, key == "gradient"
            )
            for key, title in titles.items()
        ]
        return book.conclude(rows, panels, "Veit et al. found that nearly all gradient comes from short paths.")


def _counts(lowest: int, highest: int) -> list[int]:
    return np.unique(np.linspace(lowest, highest, MAX_COUNTS).round().astype(int)).tolist()


def _swaps(pairs: Sequence[Sequence[Place]]) -> dict[Place, Place]:
    holds: dict[Place, Place] = {}
    for first, second in pairs:
        holds[first], holds[second] = holds.get(second, second), holds.get(first, first)
    return {origin: place for place, origin in holds.items() if origin != place}


def _name(place: Place) -> str:
    return f"{place[0]}.{place[1]}"
