"""Watch the user's own `fit`: keep the network's record true, and stop a `fit` that can't come out right.

XLA drops assertions, and a model around ours calls our layers' Python only to trace them. But `fit` resets every
layer's metrics before an epoch and reads them after it, outside the compiled step. The checks run there.
"""

import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.config.model import ClassNames, ModelInterface, ModelRecord
from keras_resnet.config.sketch import Sketch, joined
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.models.introspection import (
    LABEL_TASKS,
    classifier_record,
    ends_in_own_classifier,
    final_activation,
    output_paths,
)
from keras_resnet.runtime import private
from keras_resnet.runtime.private import Fit

# Bicubic resizing takes pixels from 0 to 1 a little past 1.
UNIT_RANGE = 1.5
# One pixel in this many, along each side, is enough to show fractions.
SAMPLE_STEP = 5

DIVIDED = (
    "The network got pixels no greater than 1, as if divided by 255. It takes pixels from 0 to 255, and normalises "
    "them itself. Remove the division, the Rescaling layer or preprocess_input before it, and train again."
)
MULTIPLIED = (
    "The model multiplies its input before the network, so it takes pixels from 0 to 1, and it would be given 0 to "
    "255. Leave out that layer: the network's weights stay right."
)
FROZEN = (
    "The network is frozen with random weights, so it can't learn. Unlike keras.applications, the builders load no "
    'weights by default: pass weights="imagenet". If random features are what you want, pass weights=None.'
)
SOFTMAX = (
    "The model ends in a softmax, which picks one class for each image. Several labels need a sigmoid, and numbers "
    "need no activation. Build it with class_names=data.class_names, or change its last layer."
)
UNSURE = (
    "These batches have -1 for unsure labels, which Keras's loss would train on. "
    "Compile with kr.MaskedBinaryCrossentropy()."
)
# How many images are asked whether they are of a classifier's old classes.
SAMPLE = 64


class EpochHook(keras.metrics.Metric):
    """Calls back before and after an epoch. It has no state, and adds nothing to the logs."""

    def __init__(
        self, name: str, before: Callable[[], None] | None = None, after: Callable[[], None] | None = None
    ) -> None:
        super().__init__(name=name)
        self.before, self.after = before, after

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """A custom `train_step` often updates every metric."""

    def reset_state(self) -> None:
        if self.before and private.runs_eagerly():
            self.before()

    def result(self) -> dict[str, Any]:
        if self.after and private.runs_eagerly():
            self.after()
        return {}


class _Reached(BaseException):
    """Ends a probe at the network's first layer. Keras would rewrite an `Exception`."""


_probing = ContextVar("probing", default=False)


class PixelWatch:
    """Pixels count as divided if a whole epoch has fractions and nothing above 1. Dark images have one or neither."""

    def __init__(self, layer_name: str, divided: bool | None = None) -> None:
        self._divided, self._in_eager_step = divided, False
        with keras.name_scope(layer_name):
            # Training batches with a pixel above 1, and with fractions. Each replica counts its own, as for a metric.
            self.counts = keras.Variable(
                "zeros",
                shape=(2,),
                dtype="float32",
                trainable=False,
                autocast=False,
                aggregation="sum",
                synchronization="on_read",
                name="pixel_counts",
            )

    def see(self, pixels: Any) -> None:
        """Only a training step gets the extra ops, so a graph for prediction or export has none."""
        if _probing.get() and private.runs_eagerly():
            raise _Reached(float(ops.max(pixels)))
        if private.is_differentiating():
            pixels = ops.stop_gradient(ops.cast(pixels, "float32"))
            sample = pixels[:, ::SAMPLE_STEP, ::SAMPLE_STEP]
            found = ops.stack([ops.max(pixels) > UNIT_RANGE, ops.any(sample != ops.floor(sample))])
            self.counts.assign_add(ops.cast(found, "float32"))
            self._in_eager_step = private.runs_eagerly()

    @property
    def divided(self) -> bool | None:
        """By the last epoch of `fit`, or by the steps of a custom loop. None if nothing is known."""
        counted = self._counted()
        return counted if counted is False or self._divided is None else self._divided

    def end_epoch(self) -> None:
        # With `run_eagerly`, each step reads the metrics too, and one dark batch proves nothing.
        if self._in_eager_step:
            self._in_eager_step = False
        elif (counted := self._counted()) is not None:
            self._divided = counted
            self.counts.assign(np.zeros(2, np.float32))
            if counted:
                raise UserError(DIVIDED)

    def _counted(self) -> bool | None:
        bright, fractions = self.counts.numpy() if private.runs_eagerly() else (0, 0)
        return not bright if bright or fractions else None


def kernel_sample(layer: keras.Layer) -> list[float]:
    """A few values, which change as soon as the layer trains or weights are loaded."""
    return layer.kernel.numpy().ravel()[:4].tolist()


def check_input_scale(model: keras.Model, pixels: np.ndarray) -> None:
    """Follow bright `pixels` through the user's layers, as far as the network."""
    token = _probing.set(True)
    try:
        model(pixels.astype(np.float32), training=False)
    except _Reached as reached:
        (brightest,) = reached.args
        if not UNIT_RANGE < brightest < 100 * 255:
            raise UserError(DIVIDED if brightest <= UNIT_RANGE else MULTIPLIED) from None
    finally:
        _probing.reset(token)


def begin_fit(layer: keras.Layer, fit: Fit) -> None:
    """`layer` holds the record of one of the networks in the model."""
    names = getattr(fit.x, "class_names", None)
    names = list(names) if isinstance(names, list | tuple | np.ndarray) else []
    data, model, record = ClassNames.interface_of(names), fit.model, layer.record
    multi_hot = isinstance(fit.y, np.ndarray) and fit.y.ndim == 2 and np.isin(fit.y, (0, 1)).all()
    not_one_class = data.task != "classify" if data else multi_hot and fit.y.sum(1).max() > 1
    if not_one_class and final_activation(model) == "softmax":
        raise UserError(SOFTMAX)
    if data and data.task == "multilabel" and getattr(fit.x, "has_unsure_labels", False) and _has_stock_loss(model):
        raise UserError(UNSURE)
    if len(output_paths(model)) == 1 and model.trainable_weights and getattr(model, "outputs", None):
        record = _with_classes(layer, fit, tuple(map(str, names)), data) if names else _without_stale_names(layer, fit)
    layer.record = record.replace(trained_on=joined(record.trained_on, _sketches(fit)))


def _has_stock_loss(model: keras.Model) -> bool:
    losses = (keras.losses.get(each) for each in keras.tree.flatten(model.loss) if each)
    return any(getattr(each, "fn", each).__module__.startswith("keras.") for each in losses)


def _with_classes(layer: keras.Layer, fit: Fit, names: tuple[str, ...], data: ModelInterface | None) -> ModelRecord:
    """The batches name their classes, which the model's outputs are about to learn."""
    record, own, last = layer.record, classifier_record(fit.model), output_paths(fit.model)[0].layer
    if own and layer.names_are_given and own.class_names != names:
        if sorted(own.class_names) == sorted(names):
            raise UserError(
                f"The model's classes are in another order than the data's labels, which begin {list(names[:5])}. "
                "Build it with the data's class_names as they are."
            )
        if len(own.class_names) == len(names):
            # The user's own words for the same classes.
            names = own.class_names
    else:
        layer.names_are_given = False
    if not (own or isinstance(last, keras.layers.Dense)):
        return record
    if (len(own.class_names) if own else last.units) != len(names):
        return _without_stale_names(layer, fit)
    same = bool(own and own.class_names == names)
    if not data:
        return record if same or not own else record.replace(class_names=names, thresholds=None)
    if same and record.task == data.task:
        return record.replace(preprocessing=data.preprocessing)
    # A task's own fields, such as the scale of its targets, describe a head that this model was not built with.
    plain = ModelInterface(task=data.task, class_names=data.class_names, preprocessing=data.preprocessing)
    ours = (own and not own.fitted_layer) or ends_in_own_classifier(fit.model)
    fitted_layer = None if ours and data.replace(trained_on=()) == plain else last.name
    return record.fitted_to(data.replace(class_names=names, trained_on=())).replace(fitted_layer=fitted_layer)


def _without_stale_names(layer: keras.Layer, fit: Fit) -> ModelRecord:
    """The batches have bare numbers. Classes that came with the weights stay if the model gets these images right."""
    record, own = layer.record, classifier_record(fit.model)
    numbers = tuple(map(str, range(len(record.class_names))))
    has_labels = own and own.task in LABEL_TASKS
    if not has_labels or layer.names_are_given or record.class_names == numbers or _knows_labels(fit):
        return record
    note(
        f"The model had other classes ({record.class_names[0]!r}, ...) than this fit's labels seem to be, so its "
        "classes are now numbered. To name them, pass `class_names` to the builder or to kr.export."
    )
    return record.replace(class_names=numbers, thresholds=None)


def _knows_labels(fit: Fit) -> bool:
    if not (sample := _sample(fit)):
        return False
    images, labels = sample
    scores = keras.ops.convert_to_numpy(fit.model(images.astype(np.float32), training=False))
    if labels.size == len(labels):
        labels = np.arange(scores.shape[-1]) == labels.reshape(-1, 1)
    if labels.shape != scores.shape:
        return False
    # Each image's labels must be its highest scores, in each class alike, far more often than by chance.
    present = labels > 0.5
    top = (-scores).argsort(1).argsort(1) < present.sum(1, keepdims=True)
    recalls = [top[rows, label].mean() for label, rows in enumerate(present.T) if rows.any()]
    return bool(recalls) and np.mean(recalls) >= (1 + present.mean()) / 2


def _sample(fit: Fit) -> tuple[np.ndarray, np.ndarray] | None:
    """Some images and their labels, from data that can be read twice."""
    x, batches = fit.x, []
    if fit.y is not None:
        step = max(1, len(fit.y) // SAMPLE) | 1
        batches = [(x[::step], fit.y[::step])] if hasattr(x, "shape") and hasattr(fit.y, "shape") else []
    elif isinstance(x, keras.utils.PyDataset) or hasattr(x, "as_numpy_iterator"):
        for batch in x:
            batches.append(batch[:2])
            if sum(len(images) for images, *_ in batches) >= SAMPLE:
                break
    if not batches or not all(len(each) == 2 and hasattr(each[0], "shape") for each in batches):
        return None
    images, labels = (np.concatenate([np.asarray(each) for each in part]) for part in zip(*batches, strict=True))
    return images, labels


def _sketches(fit: Fit) -> tuple[Sketch, ...]:
    """From `kr.dataset`, or from the files that `keras.utils.image_dataset_from_directory` lists."""
    if not (trained := _digests(fit.x)):
        return getattr(fit.x, "trained_on", ())
    return (Sketch.of_images(trained, _digests(fit.validation_data)),)


def _digests(batches: Any) -> list[str]:
    """As the readers take them."""
    files = filter(Path.is_file, map(Path, private.files_behind(batches)))
    return [hashlib.sha256(file.read_bytes()).hexdigest()[:32] for file in files]
