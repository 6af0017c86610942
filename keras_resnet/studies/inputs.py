"""What the studies of a trained model share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_resnet.data.class_names import model_labels
from keras_resnet.data.dataset import Dataset, digest
from keras_resnet.data.decoded import centre_views
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.inference.evaluate import scored_split
from keras_resnet.models.heads import LOGITS
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.tasks import ImageLabels, require, task_of

GRADIENT_IMAGES = 64
# At most this many counts of blocks are tried, evenly spread.
MAX_COUNTS = 20


@dataclass(frozen=True)
class StudyInputs:
    """A model with the images that it is studied on."""

    weights: Weights
    images: np.ndarray
    targets: np.ndarray
    # Whether the model's own predictions stand in for labels.
    pseudo_labels: bool

    @classmethod
    def of(cls, weights: Weights, data: Dataset, count: int, seed: int) -> "StudyInputs":
        record, task = weights.record, require(task_of(weights.record), ImageLabels, "study")
        images, split = centre_views(scored_split(data)[1].sample(count, seed), record.preprocessing)
        try:
            return cls(weights, images, task.targets(model_labels(data, split, record.class_names)), False)
        except UserError:
            if len(record.class_names) != 1000:
                raise
        # Few people have ImageNet at hand, so other photos are labelled by the whole model.
        probabilities = KerasClassifier(task.model_with(weights), record).predict(list(images))
        return cls(weights, images, task.decisions(probabilities).astype(np.float32), True)

    @property
    def task(self) -> ImageLabels:
        return require(task_of(self.weights.record), ImageLabels, "study")

    @property
    def gradient_batch(self) -> tuple[np.ndarray, np.ndarray]:
        return self.images[:GRADIENT_IMAGES], self.targets[:GRADIENT_IMAGES]

    def identity(self) -> dict[str, Any]:
        return {
            "model": self.weights.source,
            "weights": digest(self.weights.tensors[LOGITS][0].tobytes()),
            "images": len(self.images),
            "data": digest(self.images.tobytes()),
            "labels": "the whole model's own answers" if self.pseudo_labels else "the data's",
        }


def spread_counts(lowest: int, highest: int) -> list[int]:
    return np.unique(np.linspace(lowest, highest, MAX_COUNTS).round().astype(int)).tolist()
