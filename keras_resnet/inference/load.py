"""Turn a MODEL argument into a classifier."""

import os
from pathlib import Path

from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Classifier, KerasClassifier
from keras_resnet.inference.exported import find_export, open_export
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.runs import MODEL_FILE, Run, is_run
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import task_of

ModelLike = str | os.PathLike[str] | Classifier


@own_random_state()
def load(model: ModelLike) -> Classifier:
    """Open a run, a search's winner, an export, a safetensors file or a hub name."""
    if isinstance(model, Classifier):
        return model
    path = Path(model).expanduser()
    if is_run(folder := path.parent if path.name == MODEL_FILE else path):
        run = Run.open(folder)
        return KerasClassifier(run.load_model(), run.record, run)
    if export := find_export(path):
        return open_export(export)
    weights = open_weights(model)
    if not weights.record.class_names:
        raise UserError(f"{model} has no classifier. Train one with --weights.")
    return KerasClassifier(task_of(weights.record).model_with(weights), weights.record)
