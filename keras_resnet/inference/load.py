"""Turn a MODEL argument into a classifier."""

import os
from pathlib import Path

from keras_resnet.config.stored import Precision
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Classifier, LoadedClassifier
from keras_resnet.inference.exported import find_export, open_export
from keras_resnet.inference.precision import check_precision, why_bfloat16_is_slow
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.runs import MODEL_FILE, Run, is_run
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import task_of

ModelLike = str | os.PathLike[str] | Classifier


@own_random_state()
def load(model: ModelLike, *, precision: Precision | None = None) -> Classifier:
    """Open a run, a search's winner, an export, a safetensors file or a hub name.

    `precision` is "float32" or "bfloat16". By default it is float32, or the one that an export was made in.
    """
    check_precision(precision)
    classifier = model if isinstance(model, Classifier) else _open(model, precision or "float32")
    if precision not in (None, classifier.precision):
        raise UserError(
            f"This export or loaded model can't change to {precision}. Give the run or the weights that it came from."
        )
    if classifier is not model and classifier.precision == "bfloat16" and (reason := why_bfloat16_is_slow()):
        note(f"{reason}, so bfloat16 is emulated here. Expect it to be slower than float32.")
    return classifier


def _open(model: str | os.PathLike[str], precision: Precision) -> Classifier:
    path = Path(model).expanduser()
    if is_run(folder := path.parent if path.name == MODEL_FILE else path):
        run = Run.open(folder)
        return LoadedClassifier(run.load_model(), run.record, run, precision)
    if export := find_export(path):
        return open_export(export)
    weights = open_weights(model)
    if not weights.record.class_names:
        raise UserError(f"{model} has no classifier. Train one with --weights.")
    return LoadedClassifier(task_of(weights.record).model_with(weights), weights.record, None, precision)
