"""Where in an image the network found a class."""

import keras
import numpy as np

from keras_resnet.data.views import bilinear
from keras_resnet.inference.classifier import run_batch
from keras_resnet.models.heads import FEATURES, LOGITS, pooled_maps
from keras_resnet.models.layers import SignedSqrt


def grad_cam(model: keras.Model, views: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Grad-CAM on the feature maps that the classifier reads, at the finest one's size and scaled to 0..1 per image.

    Behind average pooling and one dense layer, a logit's gradient is that layer's kernel at every position.
    """
    maps = keras.tree.flatten(run_batch(keras.Model(model.input, pooled_maps(model)), views, len(views)))
    gradients = model.get_layer(LOGITS).get_weights()[0][:, classes]
    if isinstance(model.get_layer(FEATURES), SignedSqrt):
        pooled = np.abs(np.hstack([x.mean((1, 2)) for x in maps])).T
        gradients = gradients * (pooled / 2 + SignedSqrt.FLOOR) / (pooled + SignedSqrt.FLOOR) ** 1.5
    kernels = np.split(gradients, np.cumsum([x.shape[-1] for x in maps[:-1]], dtype=int))
    each = [np.einsum("nhwc,cn->nhw", x, kernel)[..., None] for x, kernel in zip(maps, kernels, strict=True)]
    heat = np.maximum(np.sum([bilinear(x, *each[0].shape[1:3]) for x in each], 0)[..., 0], 0)
    return heat / np.maximum(heat.max(axis=(1, 2), keepdims=True), 1e-12)
