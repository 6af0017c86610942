# SHIM
from typing import Any

from keras_resnet.inference.keras_runtime import run_batch  # noqa: F401
from keras_resnet.inference.predictor import Predictor as Classifier


def LoadedClassifier(model: Any, interface: Any, *_: Any) -> Classifier:
    """Write `Predictor.of(model, interface)`."""
    return Classifier.of(model, interface)


KerasClassifier = LoadedClassifier
