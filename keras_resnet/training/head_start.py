"""The fast recipe's initial weights, which spare a short run its slowest steps. The network stays the same."""

import math

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_resnet.config.stored import Plan
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoded import sample_views
from keras_resnet.models.network import layers_by_name

BRANCH_GAIN = 0.3
PATCHES = 200_000


def give_head_start(model: keras.Model, plan: Plan, train: Split) -> None:
    layers, how = layers_by_name(model), plan.preprocessing
    first = layers.get("stem_conv1", layers["stem_conv"])
    if min(how.height, how.width) >= first.kernel_size[0]:
        images = sample_views(train, how, max(1, PATCHES // (how.height * how.width)))
        normalised = (images - np.array(plan.normalisation.mean)) / plan.normalisation.deviation
        first.kernel.assign(decorrelating(keras.ops.convert_to_numpy(first.kernel), normalised))
    architecture = plan.architecture
    if architecture.shortcut != "none" and architecture.version != "v2":
        last = {"single": "_bn1", "basic": "_bn2", "bottleneck": "_bn3"}[architecture.block]
        for name, layer in layers.items():
            if name.startswith("stage") and name.endswith(last):
                layer.gamma.assign(layer.gamma * BRANCH_GAIN)


def decorrelating(kernel: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The patches' principal axes as filters, each with both signs so that ReLU loses nothing. Spare filters stay."""
    size, filters = math.prod(kernel.shape[:-1]), kernel.shape[-1]
    patches = sliding_window_view(images, kernel.shape[:-1], (1, 2, 3)).reshape(-1, size)
    axes = np.linalg.eigh(patches.T @ patches).eigenvectors[:, ::-1][:, : filters // 2]
    # The length that He's initialisation gives a filter.
    pairs = np.hstack([axes, -axes]) * math.sqrt(2)
    return np.hstack([pairs, kernel.reshape(size, filters)[:, pairs.shape[1] :]]).reshape(kernel.shape)
