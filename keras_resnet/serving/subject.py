"""What is to be exported: a Keras model with its class names, preprocessing and origin."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.inference.load import ModelLike, load
from keras_resnet.runs import Run, is_run


@dataclass(frozen=True)
class Subject:
    model: keras.Model
    class_names: tuple[str, ...] | None
    preprocessing: Preprocessing
    source: str | None = None

    @property
    def run(self) -> Run | None:
        return Run.open(self.source) if self.source and is_run(self.source) else None


def subject_of(
    model: keras.Model | ModelLike, class_names: Sequence[str] | None, preprocessing: dict[str, object] | None
) -> Subject:
    source = None
    if isinstance(model, keras.Model):
        how = _own_preprocessing(model, preprocessing or {})
        note(f"The export gives the model pixels from 0 to 255, {how.describe()}. Pass `preprocessing` to change that.")
    else:
        classifier = load(model)
        if not isinstance(classifier, KerasClassifier):
            raise UserError(f"{model} is an export already. Export the run that it came from.")
        if not isinstance(model, KerasClassifier):
            path = Path(model).expanduser()  # type: ignore[arg-type]
            source = str(Run.open(path).folder.resolve()) if is_run(path) else str(model)
        model, how = classifier.model, classifier.preprocessing.but(**preprocessing or {})
        class_names = classifier.class_names if class_names is None else class_names
    if not all(np.isfinite(weight).all() for weight in model.get_weights() if weight.dtype.kind == "f"):
        raise UserError("The model's weights are not finite, so its training diverged. Nothing was exported.")
    return Subject(model, None if class_names is None else tuple(map(str, class_names)), how, source)


def _own_preprocessing(model: keras.Model, changes: dict[str, object]) -> Preprocessing:
    """By default as `keras.utils.image_dataset_from_directory` resizes."""
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1 or (inputs and len(inputs[0].shape) != 4):
        raise UserError("Only a model with one input, of shape (height, width, channels), can be exported.")
    shape = inputs[0].shape[1:] if inputs else ()
    known = {name: size for name, size in zip(("height", "width", "channels"), shape, strict=False) if size}
    if not {"height", "width"} <= (known | changes).keys():
        raise UserError("The model takes any size. Say which to serve: preprocessing={'height': 224, 'width': 224}.")
    if any(changes.get(name, size) != size for name, size in known.items()):
        raise UserError(f"The model takes images of shape {shape}, and `preprocessing` asks for another.")
    plain = changes.get("crop_fraction") is None and changes.get("interpolation", "bilinear") == "bilinear"
    return Preprocessing.of({**known, "antialias": not plain, **changes})
