"""What the studies of a trained model share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_resnet.data.class_names import model_labels
from keras_resnet.data.dataset import Dataset, digest
from keras_resnet.data.decoded import centre_views
from keras_resnet.data.parallel import in_batches
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.inference.evaluate import scored_split
from keras_resnet.pretrained.weights import Weights

GRADIENT_IMAGES = 64
# At most this many counts of blocks are tried, evenly spread.
MAX_COUNTS = 20


@dataclass(frozen=True)
class Specimen:
    """A model with the images that it is studied on."""

    weights: Weights
    images: np.ndarray
    labels: np.ndarray
    labels_are_own: bool

    @classmethod
    def of(cls, weights: Weights, data: Dataset, count: int, seed: int) -> "Specimen":
        images, split = centre_views(scored_split(data)[1].sample(count, seed), weights.preprocessing)
        try:
            return cls(weights, images, model_labels(data, split, weights.class_names), False)
        except UserError:
            if len(weights.class_names) != 1000:
                raise
        # Few people have ImageNet at hand. On other photos, the whole model's answers stand in for labels.
        whole = KerasClassifier(weights.model(), weights.class_names, weights.preprocessing)
        batches = in_batches(images, whole.batch_size)
        return cls(weights, images, np.concatenate([whole.probabilities(batch) for batch in batches]).argmax(1), True)

    @property
    def gradient_batch(self) -> tuple[np.ndarray, np.ndarray]:
        return self.images[:GRADIENT_IMAGES], self.labels[:GRADIENT_IMAGES]

    def identity(self) -> dict[str, Any]:
        return {
            "model": self.weights.source,
            "weights": digest(self.weights.tensors["logits"][0].tobytes()),
            "images": len(self.images),
            "data": digest(self.images.tobytes()),
            "labels": "the whole model's own answers" if self.labels_are_own else "the data's",
        }


def spread_counts(lowest: int, highest: int) -> list[int]:
    return np.unique(np.linspace(lowest, highest, MAX_COUNTS).round().astype(int)).tolist()
