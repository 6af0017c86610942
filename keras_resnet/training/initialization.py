"""The fast recipe's initial weights, which spare a short run its slowest steps. The network stays the same."""

import math

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_resnet.config.stored import Plan
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoded import sample_views
from keras_resnet.models.backbone import Stages, layers_by_name
from keras_resnet.models.names import branch_end, layer_name, places

BRANCH_GAIN = 0.3
PATCHES = 200_000


def apply_head_start(model: keras.Model, plan: Plan, train: Split) -> None:
    layers, preprocessing = layers_by_name(model), plan.preprocessing
    first = next(layer for layer in Stages(model)[0].layers if isinstance(layer, keras.layers.Conv2D))
    if min(preprocessing.height, preprocessing.width) >= first.kernel_size[0]:
        images = sample_views(train, preprocessing, max(1, PATCHES // (preprocessing.height * preprocessing.width)))
        normalised = (images - np.array(plan.normalisation.mean)) / plan.normalisation.deviation
        first.kernel.assign(decorrelating(keras.ops.convert_to_numpy(first.kernel), normalised))
    architecture = plan.architecture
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
