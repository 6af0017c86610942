"""What is to be exported: a Keras model with its interface and origin."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.stored import Precision
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.inference.load import ModelLike, load
from keras_resnet.models.record import classifier_record
from keras_resnet.runs import Run, is_run
from keras_resnet.serving.losses import LossInput, loss_input

Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(frozen=True)
class ExportRequest:
    model: keras.Model
    # Without class names, the classes are numbered.
    interface: ModelInterface
    source: str | None = None
    # What the user asked to have applied to the output.
    activation: Activation | None = None
    loss_input: LossInput | None = None
    precision: Precision = "float32"

    def __post_init__(self) -> None:
        self.interface.preprocessing.check_grey_or_colour()

    @property
    def run(self) -> Run | None:
        return Run.open(self.source) if self.source and is_run(self.source) else None


def request_for(
    model: keras.Model | ModelLike,
    class_names: Sequence[str] | None,
    changes: dict[str, object],
    activation: Activation | None = None,
) -> ExportRequest:
    """`changes` are the user's changes to the preprocessing."""
    source = None
    if isinstance(model, keras.Model):
        record = classifier_record(model)
        preprocessing = _own_preprocessing(model, record.preprocessing if record else None, changes)
        interface = record.interface if record else ModelInterface(preprocessing=preprocessing)
        jpeg = ", with JPEG decoded as TensorFlow does by default" if preprocessing.jpeg_dct == "fast" else ""
        note(
            f"The export gives the model pixels from 0 to 255, {preprocessing.describe()}{jpeg}. "
            "Pass `preprocessing` to change that."
        )
        if class_names is None and record:
            note(f"The classes are the model's, from {record.class_names[0]!r} on. Pass `class_names` to change that.")
    else:
        classifier = load(model)
        if not isinstance(classifier, KerasClassifier):
            raise UserError(f"{model} is an export already. Export the run that it came from.")
        if classifier.run:
            source = str(classifier.run.folder.resolve())
        elif isinstance(model, str | Path):
            source = str(model)
        model, interface = classifier.model, classifier.interface
        preprocessing = interface.preprocessing.replace(**changes)
    if not all(np.isfinite(weight).all() for weight in model.get_weights() if weight.dtype.kind == "f"):
        raise UserError("The model's weights are not finite, so its training diverged. Nothing was exported.")
    names = interface.class_names if class_names is None else tuple(map(str, class_names))
    interface = interface.replace(class_names=names, preprocessing=preprocessing)
    return ExportRequest(model, interface, source, activation, loss_input(model))


def _own_preprocessing(model: keras.Model, recorded: Preprocessing | None, changes: dict[str, object]) -> Preprocessing:
    """By default the recorded one at the model's size, or else that of `keras.utils.image_dataset_from_directory`."""
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1 or (inputs and len(inputs[0].shape) != 4):
        raise UserError("Only a model with one input, of shape (height, width, channels), can be exported.")
    shape = inputs[0].shape[1:] if inputs else ()
    known = {name: size for name, size in zip(("height", "width", "channels"), shape, strict=False) if size}
    if not recorded and not {"height", "width"} <= (known | changes).keys():
        raise UserError("The model takes any size. Say which to serve: preprocessing={'height': 224, 'width': 224}.")
    if any(changes.get(name, size) != size for name, size in known.items()):
        raise UserError(f"The model takes images of shape {shape}, and `preprocessing` asks for another.")
    if recorded:
        return recorded.replace(**known | changes)
    plain = Preprocessing.of(known | changes)
    if (plain.resize, plain.interpolation) != ("stretch", "bilinear") or changes.get("antialias"):
        return plain
    return plain.replace(**{"antialias": False, "jpeg_dct": "fast", **changes})
