"""Turn a MODEL argument into a predictor."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias, get_args

import keras

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.stored import ExportRecord, Precision
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import Activation
from keras_resnet.inference.familiarity import Familiarity
from keras_resnet.inference.keras_runtime import KerasRuntime, use_bfloat16, why_bfloat16_is_slow
from keras_resnet.inference.own_model import own_predictor
from keras_resnet.inference.predictor import Predictor
from keras_resnet.inference.runtimes import METADATA, RUNTIMES, find_export, source_run
from keras_resnet.models.pretrained.sources import is_keras_file, model_path, open_weights, read_keras_file
from keras_resnet.runs import Run, is_run
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.tasks import task_of

ModelLike: TypeAlias = str | os.PathLike[str] | keras.Model | Predictor


@own_random_state()
def load(
    model: ModelLike,
    *,
    precision: Precision | None = None,
    class_names: Sequence[str] | None = None,
    preprocessing: dict[str, Any] | None = None,
    activation: Activation | None = None,
) -> Predictor:
    """Open a run, a search's winner, an export, a Keras model or .keras file, a safetensors file or a hub name.

    `precision` is "float32" or "bfloat16". By default it is float32, or the one that an export was made in.
    `class_names`, `preprocessing` and `activation` are as for `export`, and say what a Keras model doesn't.
    """
    check_choices(precision, activation)
    if (own := own_model(model)) is not None:
        predictor = own_predictor(own, class_names, preprocessing or {}, activation, precision or "float32")
    elif class_names is not None or preprocessing or activation:
        raise UserError(f"{model} knows its classes, size and activation. Give those only with a Keras model or file.")
    else:
        predictor = model if isinstance(model, Predictor) else _open(model, precision or "float32")
    if precision not in (None, predictor.precision):
        raise UserError(
            f"This export or loaded model can't change to {precision}. Give the run or the weights that it came from."
        )
    if predictor is not model and predictor.precision == "bfloat16" and (reason := why_bfloat16_is_slow()):
        note(f"{reason}, so bfloat16 is emulated here. Expect it to be slower than float32.")
    return predictor


def check_choices(precision: str | None, activation: str | None) -> None:
    if precision not in (None, *get_args(Precision)):
        raise UserError(f"The precision must be {' or '.join(get_args(Precision))}, not {precision!r}.")
    if activation not in (None, *get_args(Activation)):
        raise UserError(f"The activation must be one of {', '.join(get_args(Activation))}, not {activation!r}.")


def own_model(model: ModelLike) -> keras.Model | None:
    """The user's Keras model, if MODEL is one or the file of one."""
    if isinstance(model, keras.Model):
        return model
    if isinstance(model, Predictor):
        return None
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"A MODEL is a Keras model, a path or a hub name, not {type(model).__name__}.")
    return read_keras_file(path) if is_keras_file(path := model_path(model)) else None


def _open(name: str | os.PathLike[str], precision: Precision) -> Predictor:
    if is_run(path := model_path(name)):
        run = Run.open(path)
        return _in_keras(run.load_model(), run.record.model, precision, run)
    if folder := find_export(path):
        record = ExportRecord.read(folder / METADATA)
        return Predictor(RUNTIMES[record.format](folder, record), record, source_run(folder, record))
    weights = open_weights(name)
    if not weights.record.class_names:
        raise UserError(f"{name} has no classifier. Train one with --weights.")
    return _in_keras(task_of(weights.record).model_with(weights), weights.record, precision)


def _in_keras(model: keras.Model, interface: ModelInterface, precision: Precision, run: Run | None = None) -> Predictor:
    if precision == "bfloat16":
        use_bfloat16(model)
    familiarity = Familiarity.read(run.folder) if run else None
    return Predictor(KerasRuntime(model, interface, precision, familiarity), interface, run)
