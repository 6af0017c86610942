"""A job under way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from keras_resnet.config.runtime import Runtime
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.inference.scores import losses
from keras_resnet.training.devices import Devices
from keras_resnet.training.history import HistoryLog
from keras_resnet.training.job import Job


@dataclass(frozen=True)
class Session:
    """`model` is the job's float32 network on one device, which training keeps current."""

    job: Job
    folder: Path
    runtime: Runtime
    devices: Devices
    model: keras.Model
    log: HistoryLog

    @property
    def classifier(self) -> KerasClassifier:
        return KerasClassifier(self.model, self.job.data.class_names, self.job.plan.preprocessing)

    def validate(self) -> dict[str, float]:
        split = self.job.data.splits.get("val")
        return figures(self.classifier.predict(split), split.labels, "val_") if split else {}


def figures(probabilities: Any, labels: Any, prefix: str = "") -> dict[str, float]:
    accuracy = (probabilities.argmax(1) == labels).mean()
    return {f"{prefix}loss": float(losses(probabilities, labels).mean()), f"{prefix}accuracy": float(accuracy)}
