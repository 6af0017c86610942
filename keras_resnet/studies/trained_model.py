"""Studies of a trained model: its layers' responses, as in the paper, and lesions and paths, after Veit et al. 2016."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.config.architecture import Architecture
from keras_resnet.config.study import ModelStudySettings
from keras_resnet.console import tracked, working
from keras_resnet.data.dataset import Dataset, digest, model_labels
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.data.statistics import centre_views
from keras_resnet.errors import UserError
from keras_resnet.inference.evaluate import scored_split
from keras_resnet.inference.keras_runtime import run_batch
from keras_resnet.inference.predictor import Predictor
from keras_resnet.models.backbone import leaf_layers
from keras_resnet.models.names import LOGITS, Place, layer_name, places
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.models.pretrained.weights import Weights, moved, removable_blocks
from keras_resnet.reports.charts import Panel
from keras_resnet.runs import Run, is_run
from keras_resnet.studies.folder import study_folder
from keras_resnet.tasks import ImageLabels, require, task_of

GRADIENT_IMAGES = 64
# At most this many counts of blocks are tried, evenly spread.
MAX_COUNTS = 20


def model_study(
    name: str, models: Sequence[str], data: DataLike, folder: Path, settings: ModelStudySettings
) -> dict[str, Any]:
    weights = [open_weights(model) for model in models]
    tasks = [require(task_of(each.record), ImageLabels, "study") for each in weights]
    usual = Run.open(models[0]).record.data.options if is_run(models[0]) else None
    dataset = open_data(data, None, tasks[0].class_names, usual, task=tasks[0].name)
    studied = [Subject(each, task, dataset, settings) for each, task in zip(weights, tasks, strict=True)]
    if name == "responses":
        return _responses(studied, folder)
    return {"lesion": _lesion, "paths": _paths}[name](studied[0], folder, settings)


class Subject:
    """A model with the images that it is studied on."""

    def __init__(self, weights: Weights, task: ImageLabels, data: Dataset, settings: ModelStudySettings) -> None:
        self.weights, self.task, self.model = weights, task, task.model_with(weights)
        sample, labels = scored_split(data)[1].sample(settings.images, settings.seed), "the data's"
        self.images, split = centre_views(sample, weights.record.preprocessing)
        try:
            self.targets = task.targets(model_labels(data, split, task.class_names))
        except UserError:
            if len(task.class_names) != 1000:
                raise
            # Few people have ImageNet at hand, so other photos are labelled by the whole model.
            probabilities = Predictor.of(self.model, weights.record).predict(list(self.images))
            self.targets, labels = task.decisions(probabilities).astype(np.float32), "the whole model's own answers"
        self.gradient_batch = self.images[:GRADIENT_IMAGES], self.targets[:GRADIENT_IMAGES]
        # What must stay the same for a study to resume.
        self.identity = {
            "model": weights.source,
            "weights": digest(weights.tensors[LOGITS][0].tobytes()),
            "images": len(self.images),
            "data": digest(self.images.tobytes()),
            "labels": labels,
        }


@working("Measuring responses")
def _responses(studied: Sequence[Subject], folder: Path) -> dict[str, Any]:
    named = {f"{n}: {each.weights.record.architecture.name}": each for n, each in enumerate(studied, 1)}
    with study_folder(folder, "responses", {name: each.identity for name, each in named.items()}) as store:
        found = {
            name: store.cached(name, partial(layer_responses, each.model, each.task, *each.gradient_batch))
            for name, each in named.items()
        }
        panels = [
            Panel("3x3 layer", label, {n: (range(1, len(r) + 1), [x[key] for x in r]) for n, r in found.items()}, log)
            for label, key, log in (("output deviation", "deviation", False), ("gradient norm", "gradient_norm", True))
        ]
        return store.write_report([{"model": name, **row} for name, rows in found.items() for row in rows], panels)


def _lesion(subject: Subject, folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    """Error with blocks dropped or swapped."""
    weights, rng = subject.weights, np.random.default_rng(settings.seed)
    removable, gated = removable_blocks(weights), GatedModel(subject.model, weights.record.architecture, subject.task)
    pairs = [pair for pair in itertools.combinations(removable, 2) if pair[0][0] == pair[1][0]]
    # Each lesion: its kind, its place on the figure's axis, the blocks dropped, and the blocks moved.
    lesions: list[tuple[str, int, list[Place], dict[Place, Place]]] = [("whole", 0, [], {})]
    lesions += [("drop one", number, [place], {}) for number, place in enumerate(gated.gates, 1)]
    for count, _ in itertools.product(_spread_counts(1, len(removable)), range(settings.samples)):
        lesions.append(("drop several", count, [removable[i] for i in rng.permutation(len(removable))[:count]], {}))
        if pairs and count <= len(removable) // 2:
            lesions.append(("swap", count, [], _swaps([pairs[i] for i in rng.integers(len(pairs), size=count)])))

    def error(dropped: list[Place], moves: dict[Place, Place]) -> float:
        moved(weights, moves).load_into(subject.model, head=True)
        return gated.without(dropped, subject.images, subject.targets)["error"]

    def line(*kinds: str) -> tuple[list[int], list[float]]:
        own = [row for row in rows if row["lesion"] in kinds]
        steps = sorted({row["at"] for row in own})
        return steps, [100 * np.mean([row["error"] for row in own if row["at"] == at]) for at in steps]

    rows: list[dict[str, Any]] = []
    with study_folder(folder, "lesion", subject.identity | dict(settings)) as store:
        for kind, at, dropped, moves in tracked("Lesions", lesions, len(lesions), "lesion"):
            swapped = (f"{block_name(origin)}>{block_name(place)}" for origin, place in sorted(moves.items()))
            blocks = " ".join([*map(block_name, sorted(dropped)), *swapped])
            found = store.cached(blocks or "whole", partial(error, dropped, moves))
            rows.append({"lesion": kind, "at": at, "blocks": blocks, "error": found})
        whole = ([1, len(gated.gates)], [100 * rows[0]["error"]] * 2)
        panels = [
            Panel("block whose branch is dropped", "error, %", {"one dropped": line("drop one"), "whole model": whole}),
            Panel("blocks dropped", "mean error, %", {"": line("whole", "drop several")}),
            Panel("swaps within a stage", "mean error, %", {"": line("whole", "swap")}),
        ]
        return store.write_report(rows, panels[: 3 if pairs else 2])


def _swaps(pairs: Sequence[Sequence[Place]]) -> dict[Place, Place]:
    holds: dict[Place, Place] = {}
    for first, second in pairs:
        holds[first], holds[second] = holds.get(second, second), holds.get(first, first)
    return {origin: place for place, origin in holds.items() if origin != place}


def block_name(place: Place) -> str:
    return f"{place[0]}.{place[1]}"


def _paths(subject: Subject, folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    """How much gradient the paths of each length carry."""
    architecture, rng = subject.weights.record.architecture, np.random.default_rng(settings.seed)
    if architecture.shortcut == "none" or architecture.merge != "add":
        raise UserError(f"{subject.weights.source} adds no shortcuts, so it has one path. Use a residual net.")
    gated, blocks = GatedModel(subject.model, architecture, subject.task), list(places(architecture))
    lengths = list(range(len(blocks) + 1)) if len(blocks) <= 60 else _spread_counts(0, len(blocks))

    def mean_norm(draws: list[np.ndarray]) -> float:
        gradients = (gated.path_gradient([blocks[i] for i in draw], *subject.gradient_batch) for draw in draws)
        return float(np.mean([np.linalg.norm(each.astype(float)) for each in gradients]))

    rows: list[dict[str, Any]] = []
    with study_folder(folder, "paths", subject.identity | dict(settings)) as store:
        for length in tracked("Path lengths", lengths, len(lengths), "length"):
            count = math.comb(len(blocks), length)
            draws = [rng.permutation(len(blocks))[:length] for _ in range(min(count, settings.samples))]
            norm = store.cached(str(length), partial(mean_norm, draws))
            rows.append({"length": length, "paths": float(count), "gradient": norm, "total_gradient": count * norm})
        titles = {"paths": "number of paths", "gradient": "gradient norm per path", "total_gradient": "their product"}
        panels = [
            Panel("path length, in branches", title, {"": (lengths, [row[key] for row in rows])}, key == "gradient")
            for key, title in titles.items()
        ]
        return store.write_report(rows, panels)


def _spread_counts(lowest: int, highest: int) -> list[int]:
    return np.unique(np.linspace(lowest, highest, MAX_COUNTS).round().astype(int)).tolist()


# Clones of a model that share its weights, and let a study switch blocks off or measure layers


def _clone(model: keras.Model, replace: Callable[[keras.Layer], keras.Layer]) -> keras.Model:
    """The model up to its logits, with each layer passed through `replace`."""
    logits = keras.Model(model.input, model.get_layer(LOGITS).output)
    return keras.models.clone_model(logits, clone_function=replace, recursive=True)


class _Gate(keras.layers.Layer):
    """A block's addition, with switches: the branch's output, the branch's gradient, and the shortcut's gradient."""

    def build(self, input_shape: Any) -> None:
        self.switches = self.add_weight((3,), "ones", trainable=False, name="switches")

    def call(self, inputs: Any) -> Any:
        branch, shortcut = _scale_gradient(inputs[0], self.switches[1]), _scale_gradient(inputs[1], self.switches[2])
        return self.switches[0] * branch + shortcut


def _scale_gradient(x: Any, factor: Any) -> Any:
    """The same values, whose gradient is multiplied by `factor`."""
    constant = ops.stop_gradient(x)
    return constant + factor * (x - constant)


class GatedModel:
    """One compiled model for every choice of blocks."""

    def __init__(self, model: keras.Model, architecture: Architecture, task: ImageLabels) -> None:
        self.task, self.gates = task, {place: _Gate(name=layer_name(place, "add")) for place in places(architecture)}
        by_name = {gate.name: gate for gate in self.gates.values()}
        self.model = _clone(model, lambda layer: by_name.get(layer.name, layer))
        self.input_gradient = gradient_function(self.model, task, of_weights=False)

    def without(self, dropped: Collection[Place], images: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Error and loss with the branches of some blocks switched off."""
        for place, gate in self.gates.items():
            gate.switches.assign([float(place not in dropped), 1, 1])
        logits = np.concatenate([run_batch(self.model, images[at : at + 32], 32) for at in range(0, len(images), 32)])
        scored = self.task.activate(logits), targets
        return {"error": float((~self.task.hits(*scored)).mean()), "loss": float(self.task.losses(*scored).mean())}

    def path_gradient(self, through: Collection[Place], images: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The input's gradient along one path: the branches of these blocks, and the shortcuts of the rest."""
        for place, gate in self.gates.items():
            gate.switches.assign([1, float(place in through), float(place not in through)])
        return self.input_gradient(images, targets)[0]


def gradient_function(
    model: keras.Model, task: ImageLabels, *, of_weights: bool
) -> Callable[[Any, Any], list[np.ndarray]]:
    """The loss's gradient for the input, or for each trainable weight, of a model that gives logits."""
    loss = task.training_loss()["loss"]
    if keras.backend.backend() == "jax":
        import jax

        def stateless(inputs: Any, weights: Any, others: Any, targets: Any) -> Any:
            return loss(targets, model.stateless_call(weights, others, inputs[0])[0])

        compiled = jax.jit(jax.grad(stateless, int(of_weights)))

        def gradients(images: Any, targets: Any) -> Any:
            state = ([v.value for v in each] for each in (model.trainable_variables, model.non_trainable_variables))
            return compiled([images], *state, targets)
    else:
        import tensorflow as tf

        @tf.function(autograph=False)
        def gradients(images: Any, targets: Any) -> Any:
            with tf.GradientTape(watch_accessed_variables=of_weights) as tape:
                tape.watch(images)
                value = loss(targets, model(images))
            return tape.gradient(value, model.trainable_variables if of_weights else [images])

    return lambda images, targets: [np.asarray(each) for each in gradients(images.astype(np.float32), targets)]


class _DeviationProbe(keras.layers.Layer):
    def __init__(self, inner: keras.Layer) -> None:
        super().__init__(name=f"{inner.name}_watched")
        self.inner = inner
        self.deviation = self.add_weight((), "zeros", trainable=False, name="deviation")

    def compute_output_spec(self, inputs: Any) -> Any:
        return self.inner.compute_output_spec(inputs)

    def call(self, inputs: Any) -> Any:
        outputs = self.inner(inputs)
        self.deviation.assign(ops.std(outputs))
        return outputs


def layer_responses(
    model: keras.Model, task: ImageLabels, images: np.ndarray, targets: np.ndarray
) -> list[dict[str, Any]]:
    """For each 3x3 layer: its output's deviation after batch norm, before any ReLU or addition; its gradient's norm."""
    layers = {layer.name: layer for layer in leaf_layers(model)}
    convs = [each for each in layers.values() if isinstance(each, keras.layers.Conv2D) and each.kernel_size == (3, 3)]
    # In v2, no batch norm follows a branch's last convolution.
    norm_of = {id(each.input): each for each in layers.values() if isinstance(each, keras.layers.BatchNormalization)}
    ends = [norm_of.get(id(conv.output), conv) for conv in convs]
    watched = {layer.name: _DeviationProbe(layer) for layer in ends}
    _clone(model, lambda layer: watched.get(layer.name, layer))(images.astype(np.float32))

    logits = _clone(model, lambda layer: layer)
    gradients = gradient_function(logits, task, of_weights=True)(images, targets)
    gradient_of = dict(zip(map(id, logits.trainable_variables), gradients, strict=True))
    return [
        {
            "layer": conv.name,
            "deviation": float(ops.convert_to_numpy(watched[end.name].deviation)),
            "gradient_norm": float(np.linalg.norm(gradient_of[id(conv.trainable_variables[0])])),
        }
        for conv, end in zip(convs, ends, strict=True)
    ]
