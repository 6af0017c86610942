"""Turn a MODEL argument into a classifier."""

import os
from pathlib import Path

from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Classifier, KerasClassifier
from keras_resnet.inference.exported import find_export, open_export
from keras_resnet.pretrained.sources import open_weights
from keras_resnet.runs import MODEL_FILE, Run, is_run

ModelLike = str | os.PathLike[str] | Classifier


def load(model: ModelLike) -> Classifier:
    """Open a run, a search's winner, an export, a safetensors file or a hub name."""
    if isinstance(model, Classifier):
        return model
    path = Path(model).expanduser()
    if is_run(folder := path.parent if path.name == MODEL_FILE else path):
        run = Run.open(folder)
        classifier = KerasClassifier(run.load_model(), run.class_names, run.record.preprocessing)
        classifier.run = run
        return classifier
    if export := find_export(path):
        return open_export(export)
    weights = open_weights(model)
    if not weights.class_names:
        raise UserError(f"{model} has no classifier. Train one with --weights.")
    return KerasClassifier(weights.model(), weights.class_names, weights.preprocessing)
