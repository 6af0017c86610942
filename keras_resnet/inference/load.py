"""Turn a MODEL argument into a classifier."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras

from keras_resnet.config.stored import Precision
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import Activation, check_activation
from keras_resnet.inference.classifier import Classifier, LoadedClassifier
from keras_resnet.inference.exported import find_export, open_export
from keras_resnet.inference.own_model import OwnClassifier
from keras_resnet.inference.precision import check_precision, why_bfloat16_is_slow
from keras_resnet.models.keras_file import is_keras_file, read_keras_file
from keras_resnet.models.pretrained.sources import model_path, open_weights
from keras_resnet.runs import Run, is_run
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import task_of

ModelLike: TypeAlias = str | os.PathLike[str] | keras.Model | Classifier


@own_random_state()
def load(
    model: ModelLike,
    *,
    precision: Precision | None = None,
    class_names: Sequence[str] | None = None,
    preprocessing: dict[str, Any] | None = None,
    activation: Activation | None = None,
) -> Classifier:
    """Open a run, a search's winner, an export, a Keras model or .keras file, a safetensors file or a hub name.

    `precision` is "float32" or "bfloat16". By default it is float32, or the one that an export was made in.
    `class_names`, `preprocessing` and `activation` are as for `export`, and say what a Keras model doesn't.
    """
    check_precision(precision)
    check_activation(activation)
    classifier: Classifier
    if (own := own_model(model)) is not None:
        classifier = OwnClassifier(own, class_names, preprocessing or {}, activation, precision or "float32")
    elif class_names is not None or preprocessing or activation:
        raise UserError(f"{model} knows its classes, size and activation. Give those only with a Keras model or file.")
    else:
        classifier = model if isinstance(model, Classifier) else _open(model, precision or "float32")
    if precision not in (None, classifier.precision):
        raise UserError(
            f"This export or loaded model can't change to {precision}. Give the run or the weights that it came from."
        )
    if classifier is not model and classifier.precision == "bfloat16" and (reason := why_bfloat16_is_slow()):
        note(f"{reason}, so bfloat16 is emulated here. Expect it to be slower than float32.")
    return classifier


def own_model(model: ModelLike) -> keras.Model | None:
    """The user's Keras model, if MODEL is one or the file of one."""
    if isinstance(model, keras.Model):
        return model
    if isinstance(model, Classifier):
        return None
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"A MODEL is a Keras model, a path or a hub name, not {type(model).__name__}.")
    return read_keras_file(path) if is_keras_file(path := model_path(model)) else None


def _open(model: str | os.PathLike[str], precision: Precision) -> Classifier:
    if is_run(path := model_path(model)):
        run = Run.open(path)
        return LoadedClassifier(run.load_model(), run.record, run, precision)
    if export := find_export(path):
        return open_export(export)
    weights = open_weights(model)
    if not weights.record.class_names:
        raise UserError(f"{model} has no classifier. Train one with --weights.")
    return LoadedClassifier(task_of(weights.record).model_with(weights), weights.record, None, precision)
