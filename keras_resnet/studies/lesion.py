"""Error with blocks dropped or swapped, after Veit et al. 2016."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.config.study import ModelStudySettings
from keras_resnet.console import progress
from keras_resnet.models.names import Place
from keras_resnet.models.pretrained.surgery import moved, removable_blocks
from keras_resnet.reports.charts import Panel
from keras_resnet.studies.folder import study_folder
from keras_resnet.studies.inputs import StudyInputs, spread_counts
from keras_resnet.studies.instruments import GatedModel


def lesion(inputs: StudyInputs, folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    weights, rng = inputs.weights, np.random.default_rng(settings.seed)
    removable, model = removable_blocks(weights), inputs.task.model_with(weights)
    gated = GatedModel(model, weights.record.architecture, inputs.task)
    pairs = [pair for pair in itertools.combinations(removable, 2) if pair[0][0] == pair[1][0]]
    # Each lesion: its kind, its place on the figure's axis, the blocks dropped, and the blocks moved.
    lesions: list[tuple[str, int, list[Place], dict[Place, Place]]] = [("whole", 0, [], {})]
    lesions += [("drop one", number, [place], {}) for number, place in enumerate(gated.gates, 1)]
    for count, _ in itertools.product(spread_counts(1, len(removable)), range(settings.samples)):
        lesions.append(("drop several", count, [removable[i] for i in rng.permutation(len(removable))[:count]], {}))
        if pairs and count <= len(removable) // 2:
            lesions.append(("swap", count, [], _swaps([pairs[i] for i in rng.integers(len(pairs), size=count)])))

    def error(dropped: list[Place], moves: dict[Place, Place]) -> float:
        moved(weights, moves).load_into(model, head=True)
        return gated.without(dropped, inputs.images, inputs.targets)["error"]

    with study_folder(folder, "lesion", inputs.identity() | dict(settings)) as store:
        rows: list[dict[str, Any]] = []
        with progress("Lesions", len(lesions), "lesion") as bar:
            for kind, at, dropped, moves in lesions:
                blocks = " ".join(
                    [*map(_name, sorted(dropped)), *(f"{_name(a)}>{_name(b)}" for a, b in sorted(moves.items()))]
                )
                found = store.cached(blocks or "whole", partial(error, dropped, moves))
                rows.append({"lesion": kind, "at": at, "blocks": blocks, "error": found})
                bar.update()

        def line(*kinds: str) -> tuple[list[int], list[float]]:
            places = sorted({row["at"] for row in rows if row["lesion"] in kinds})
            return places, [
                100 * np.mean([r["error"] for r in rows if r["lesion"] in kinds and r["at"] == at]) for at in places
            ]

        whole = ([1, len(gated.gates)], [100 * rows[0]["error"]] * 2)
        panels = [
            Panel("block whose branch is dropped", "error, %", {"one dropped": line("drop one"), "whole model": whole}),
            Panel("blocks dropped", "mean error, %", {"": line("whole", "drop several")}),
            Panel("swaps within a stage", "mean error, %", {"": line("whole", "swap")}),
        ]
        expected = "Veit et al. found that one block hardly matters unless it downsamples, and error rises smoothly."
        return store.write_report(rows, panels[: 3 if pairs else 2], expected)


def _swaps(pairs: Sequence[Sequence[Place]]) -> dict[Place, Place]:
    holds: dict[Place, Place] = {}
    for first, second in pairs:
        holds[first], holds[second] = holds.get(second, second), holds.get(first, first)
    return {origin: place for place, origin in holds.items() if origin != place}


def _name(place: Place) -> str:
    return f"{place[0]}.{place[1]}"
