"""Keep a network's record true while the user's own `fit` trains it, and stop a `fit` that can't come out right."""

import hashlib
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet.config.model import ClassNames, ModelRecord
from keras_resnet.config.sketch import Sketch, joined
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.models.heads import LOGITS
from keras_resnet.models.layers import RecordedRescaling
from keras_resnet.models.record import classifier_record, ends_in_own_classifier, final_activation, heads
from keras_resnet.runtime.private import Fit, files_behind

SOFTMAX = (
    "The model ends in a softmax, which picks one class, and these images have several labels. They need a sigmoid: "
    "build it with class_names=data.class_names, or end it in a sigmoid."
)
UNSURE = (
    "These batches have -1 for unsure labels, which Keras's loss would train on. "
    "Compile with kr.MaskedBinaryCrossentropy()."
)
# How many images are asked whether they are of a classifier's old classes.
SAMPLE = 64


def begin_fit(layer: RecordedRescaling, fit: Fit) -> None:
    """`layer` holds the record of one of the networks in the model."""
    names = getattr(fit.x, "class_names", None)
    names = list(names) if isinstance(names, list | tuple | np.ndarray) else []
    data = ClassNames.interface_of(names)
    rows = isinstance(fit.y, np.ndarray) and fit.y.ndim == 2 and np.isin(fit.y, (0, 1)).all()
    several = data.task == "multilabel" if data else rows and fit.y.sum(1).max() > 1
    if several and final_activation(fit.model) == "softmax":
        raise UserError(SOFTMAX)
    if several and getattr(fit.x, "has_unsure_labels", False) and _has_stock_loss(fit.model):
        raise UserError(UNSURE)
    record = layer.record
    if _trains_classifier(fit.model):
        record = _with_classes(layer, fit, tuple(map(str, names))) if names else _without_stale_names(layer, fit)
    layer.record = record.replace(trained_on=joined(record.trained_on, _sketches(fit)))


def _has_stock_loss(model: keras.Model) -> bool:
    losses = (keras.losses.get(each) for each in keras.tree.flatten(model.loss) if each)
    return any(getattr(each, "fn", each).__module__.startswith("keras.") for each in losses)


def _trains_classifier(model: keras.Model) -> bool:
    found = heads(model)
    return len(found) == 1 and bool(model.trainable_weights) and len(getattr(model, "outputs", None) or ()) == 1


def _with_classes(layer: RecordedRescaling, fit: Fit, names: tuple[str, ...]) -> ModelRecord:
    """The batches name their classes, which the model's outputs are about to learn."""
    record, own, data = layer.record, classifier_record(fit.model), ClassNames.interface_of(fit.x.class_names)
    ((_, last),) = heads(fit.model)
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
    ours = (own and not own.fitted_layer) or (last.name == LOGITS and ends_in_own_classifier(fit.model))
    changes = {"task": data.task, "class_names": names, "preprocessing": data.preprocessing}
    thresholds = record.thresholds if same and record.task == data.task else None
    return record.replace(**changes, thresholds=thresholds, fitted_layer=None if ours else last.name)


def _without_stale_names(layer: RecordedRescaling, fit: Fit) -> ModelRecord:
    """The batches have bare numbers. Names that came with the weights stay if the model gets these images right."""
    record, own = layer.record, classifier_record(fit.model)
    numbers = tuple(map(str, range(len(record.class_names))))
    if not own or layer.names_are_given or own.task == "detect" or own.class_names == numbers or _knows_labels(fit):
        return record
    note(
        f"This fit's labels don't seem to be the model's classes, from {own.class_names[0]!r} on, so those are now "
        "numbered. To name them, pass `class_names` to the builder or to kr.export."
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
    files = filter(Path.is_file, map(Path, files_behind(batches)))
    return [hashlib.sha256(file.read_bytes()).hexdigest()[:32] for file in files]
