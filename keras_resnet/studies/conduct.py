"""Start a study by its name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_resnet.config.study import ModelStudySettings, TrainingStudySettings
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.runs import Run, is_run
from keras_resnet.studies.comparisons import degradation, shortcuts
from keras_resnet.studies.inputs import StudyInputs
from keras_resnet.studies.lesion import lesion
from keras_resnet.studies.paths import paths
from keras_resnet.studies.responses import responses
from keras_resnet.tasks import TASKS, ImageLabels, require, task_of
from keras_resnet.training.preparation import open_training_data


def training_study(name: str, data: DataLike, folder: Path, settings: TrainingStudySettings) -> dict[str, Any]:
    dataset = open_training_data(folder, data, settings)
    require(TASKS[dataset.task], ImageLabels, "study")
    return {"degradation": degradation, "shortcuts": shortcuts}[name](dataset, folder, settings)


def model_study(
    name: str, models: Sequence[str], data: DataLike, folder: Path, settings: ModelStudySettings
) -> dict[str, Any]:
    weights = [open_weights(model) for model in models]
    for each in weights:
        require(task_of(each.record), ImageLabels, "study")
    usual = Run.open(models[0]).record.data.options if is_run(models[0]) else None
    dataset = open_data(data, None, weights[0].record.class_names, usual, task=weights[0].record.task)
    studied = [StudyInputs.of(each, dataset, settings.images, settings.seed) for each in weights]
    if name == "responses":
        return responses(studied, folder, settings)
    return {"lesion": lesion, "paths": paths}[name](studied[0], folder, settings)
