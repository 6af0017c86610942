# SHIM
# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
from keras_resnet.runs import Run
from keras_resnet.training import dataset


def open_training_data(folder, data, settings):
    return dataset.open_training_data(data, settings, Run.begun(folder))


def prepare_data(data, weights, settings, folder, cache, *, ranks=False):
    return dataset.prepare_data(data, weights, settings, cache, Run.begun(folder), ranks=ranks)
