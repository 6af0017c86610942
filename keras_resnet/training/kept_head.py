"""Carry a run's classifier over to data with other classes, for the classes that both have."""

from dataclasses import dataclass
from typing import Self

import keras
import numpy as np

from keras_resnet.data.class_names import match_name
from keras_resnet.data.copies import TrainingImages, has_copy_in
from keras_resnet.data.dataset import Dataset
from keras_resnet.models.heads import LOGITS
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.tasks import ImageLabels, require, task_of

# With this share of the old head's images at hand, a new ridge head learns all that the old one knew.
NEARLY_ALL = 0.9


def shared_classes(weights: Weights, data: Dataset) -> dict[int, int]:
    """From each class of the data that the weights know, to its column there."""
    known = weights.record.class_names if weights.record.task == data.task and LOGITS in weights.tensors else ()
    matches = (match_name(name, known) for name in data.class_names)
    return {label: known.index(name) for label, name in enumerate(matches) if name is not None}


def ridge_needs_head(weights: Weights, data: Dataset, fitted_on: TrainingImages) -> bool:
    """Whether the data adds classes, and lacks images that the old head learnt from. It must have been decoded."""
    if not 0 < len(shared_classes(weights, data)) < len(data.class_names):
        return False
    at_hand = np.concatenate([split.signatures for part, split in data.splits.items() if part != "test"])
    return bool(fitted_on.names) or bool(has_copy_in(fitted_on.signatures, at_hand).mean() < NEARLY_ALL)


@dataclass(frozen=True)
class KeptHead:
    """The old dense layer. Its columns `old` are the classes `new` of the data."""

    kernel: np.ndarray
    bias: np.ndarray
    new: list[int]
    old: list[int]

    @classmethod
    def of(cls, weights: Weights, data: Dataset) -> Self:
        shared, (kernel, bias) = shared_classes(weights, data), weights.tensors[LOGITS]
        task = require(task_of(weights.record), ImageLabels, "Adding classes")
        return cls(task.centred(kernel), task.centred(bias), list(shared), list(shared.values()))

    def load_into(self, model: keras.Model) -> None:
        """For gradient descent. The other classes keep their fresh weights."""
        kernel, bias = model.get_layer(LOGITS).get_weights()
        kernel[:, self.new], bias[self.new] = self.kernel[:, self.old], self.bias[self.old]
        model.get_layer(LOGITS).set_weights([kernel, bias])

    def ridge_prior(self, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The kernel that a ridge head shrinks towards: the old one, scaled from logits to targets of 0 and 1."""
        targets = np.maximum(targets, 0)
        # An image of new classes alone says nothing about that scale.
        rows = targets[:, self.new].any(1) | ~targets.any(1)
        prior = np.zeros((len(self.kernel), targets.shape[1]))
        if rows.any():
            logits = features[rows] @ self.kernel + self.bias
            wanted = np.zeros(logits.shape)
            wanted[:, self.old] = targets[rows][:, self.new]
            logits -= logits.mean()
            scale = max(0, (logits * wanted).sum()) / max((logits**2).sum(), 1e-12)
            prior[:, self.new] = scale * self.kernel[:, self.old]
        return prior
