"""A run's initial weights beside the pretrained ones: from the data, or from the head of an earlier run."""

import math
from dataclasses import dataclass
from typing import Self

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_resnet.config.model import ModelRecord
from keras_resnet.data.copies import TrainingImages, has_copy_in
from keras_resnet.data.dataset import Dataset, Split, match_name
from keras_resnet.data.statistics import sample_views
from keras_resnet.models.backbone import Stages, layers_by_name
from keras_resnet.models.names import LOGITS, branch_end, layer_name, places
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.tasks import TASKS, ImageLabels, require, task_of

BRANCH_GAIN = 0.3
PATCHES = 200_000
# With this share of the old head's images at hand, a new ridge head learns all that the old one knew.
NEARLY_ALL = 0.9


def initialise_from_data(model: keras.Model, record: ModelRecord, train: Split) -> None:
    """A decorrelating first layer and small residual branches spare a short run its slowest steps."""
    layers, preprocessing = layers_by_name(model), record.preprocessing
    first = next(layer for layer in Stages(model)[0].layers if isinstance(layer, keras.layers.Conv2D))
    if min(preprocessing.height, preprocessing.width) >= first.kernel_size[0]:
        images = sample_views(train, preprocessing, max(1, PATCHES // (preprocessing.height * preprocessing.width)))
        normalised = (images - np.array(record.normalisation.mean)) / record.normalisation.deviation
        first.kernel.assign(decorrelating(keras.ops.convert_to_numpy(first.kernel), normalised))
    architecture = record.architecture
    if architecture.shortcut != "none" and architecture.version != "v2":
        for place in places(architecture):
            norm = layers[layer_name(place, branch_end(architecture))]
            norm.gamma.assign(norm.gamma * BRANCH_GAIN)


def decorrelating(kernel: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The patches' principal axes as filters, each with both signs so that ReLU loses nothing. Spare filters stay."""
    size, filters = math.prod(kernel.shape[:-1]), kernel.shape[-1]
    patches = sliding_window_view(images, kernel.shape[:-1], (1, 2, 3)).reshape(-1, size)
    axes = np.linalg.eigh(patches.T @ patches).eigenvectors[:, ::-1][:, : filters // 2]
    # The length that He's initialisation gives a filter.
    pairs = np.hstack([axes, -axes]) * math.sqrt(2)
    return np.hstack([pairs, kernel.reshape(size, filters)[:, pairs.shape[1] :]]).reshape(kernel.shape)


def same_classifier(weights: Weights, data: Dataset) -> bool:
    return (weights.record.task, weights.record.class_names) == (data.task, data.class_names)


def shared_classes(weights: Weights, data: Dataset) -> dict[int, int]:
    """From each class of the data that the weights know, to its column there."""
    alike = weights.record.task == data.task and issubclass(TASKS[data.task], ImageLabels)
    known = weights.record.class_names if alike and LOGITS in weights.tensors else ()
    matches = (match_name(name, known) for name in data.class_names)
    return {label: known.index(name) for label, name in enumerate(matches) if name is not None}


def ridge_needs_head(weights: Weights, data: Dataset, fitted_on: TrainingImages) -> bool:
    """Whether the data adds classes, and lacks images that the old head learnt from. It must have been decoded."""
    if not 0 < len(shared_classes(weights, data)) < len(data.class_names):
        return False
    at_hand = np.concatenate([split.signatures for part, split in data.splits.items() if part != "test"])
    return bool(fitted_on.names) or bool(has_copy_in(fitted_on.signatures, at_hand).mean() < NEARLY_ALL)


@dataclass(frozen=True)
class CarriedHead:
    """An earlier run's dense layer. Its columns `old` are the classes `new` of the data."""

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
