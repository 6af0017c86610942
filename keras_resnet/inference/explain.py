"""Where in an image the network found a class."""

import keras
import numpy as np

from keras_resnet.inference.classifier import run_batch
from keras_resnet.models.heads import FEATURES, LOGITS


def grad_cam(model: keras.Model, views: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Grad-CAM on the last feature map, scaled to 0..1 per image.

    Behind average pooling and one dense layer, a logit's gradient is that layer's kernel at every position.
    """
    maps = run_batch(keras.Model(model.input, model.get_layer(FEATURES).input), views, len(views))
    kernel = model.get_layer(LOGITS).get_weights()[0]
    heat = np.maximum(np.einsum("nhwc,cn->nhw", maps, kernel[:, classes]), 0)
    return heat / np.maximum(heat.max(axis=(1, 2), keepdims=True), 1e-12)
