"""Where in an image the network found a class."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.data.views import bilinear
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import run_batch
from keras_resnet.inference.tracing import gradients, last_dense, recording
from keras_resnet.models.heads import FEATURES, LOGITS, pooled_maps
from keras_resnet.models.layers import SignedSqrt
from keras_resnet.models.record import is_own_classifier

# From views, and a class for each, to heat maps from 0 to 1.
Explainer = Callable[[np.ndarray, np.ndarray], np.ndarray]


def grad_cam(model: keras.Model, views: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return explainer(model, views.shape[1:])(views, classes)


def explainer(model: keras.Model, shape: tuple[int, ...]) -> Explainer:
    """Grad-CAM for views of this shape. A user's model is explained at the last feature map that its output uses."""
    if is_own_classifier(model):
        return partial(_in_closed_form, model, keras.Model(model.input, pooled_maps(model)))
    return partial(_by_gradients, model, *_last_map(model, shape))


def _in_closed_form(model: keras.Model, body: keras.Model, views: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """On all the feature maps that our classifier reads, at the finest one's size.

    Behind average pooling and one dense layer, a logit's gradient is that layer's kernel at every position.
    """
    maps = [np.asarray(x, np.float32) for x in keras.tree.flatten(run_batch(body, views, len(views)))]
    slopes = model.get_layer(LOGITS).get_weights()[0][:, classes]
    if isinstance(model.get_layer(FEATURES), SignedSqrt):
        pooled = np.abs(np.hstack([x.mean((1, 2)) for x in maps])).T
        slopes = slopes * (pooled / 2 + SignedSqrt.FLOOR) / (pooled + SignedSqrt.FLOOR) ** 1.5
    kernels = np.split(slopes, np.cumsum([x.shape[-1] for x in maps[:-1]], dtype=int))
    each = [np.einsum("nhwc,cn->nhw", x, kernel)[..., None] for x, kernel in zip(maps, kernels, strict=True)]
    return _scaled(np.sum([bilinear(x, *each[0].shape[1:3]) for x in each], 0)[..., 0])


def _by_gradients(
    model: keras.Model, call: int, shape: tuple[int, ...], views: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    images = ops.convert_to_tensor(views.astype(np.float32))
    with recording(model) as calls:
        model(images, training=False)
    maps = ops.convert_to_numpy(ops.cast(calls[call].output, "float32"))
    # One offset for all of a channel's positions gets the sum of their gradients, which is Grad-CAM's weight.
    offsets = {call: ops.zeros((len(views), 1, 1, shape[-1]))}
    weights = ops.convert_to_numpy(gradients(partial(_logits, model, images, classes), offsets)[call])
    return _scaled((maps * weights).sum(-1))


def _logits(model: keras.Model, images: Any, classes: np.ndarray, offsets: dict[int, Any]) -> Any:
    """The sum of each image's logit for its class. A confident softmax has no gradient left."""
    with recording(model, offsets) as calls:
        scores = keras.tree.flatten(model(images, training=False))[0]
    if dense := last_dense(calls, scores.shape[-1]):
        scores = ops.matmul(ops.cast(dense.inputs, "float32"), ops.cast(dense.layer.kernel, "float32"))
    # A single output is the evidence for the second of two classes.
    chosen = 2.0 * classes[:, None] - 1 if scores.shape[-1] == 1 else classes[:, None] == np.arange(scores.shape[-1])
    return ops.sum(ops.cast(scores, "float32") * chosen.astype(np.float32))


def _last_map(model: keras.Model, shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The number of the call that makes it, and its shape. A head on an early stage leaves the later ones unused."""
    images = ops.convert_to_tensor(np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype(np.float32))
    with recording(model) as calls:
        model(images, training=False)
    shapes = {number: tuple(getattr(call.output, "shape", ())) for number, call in enumerate(calls)}
    maps = {number: each for number, each in shapes.items() if len(each) == 4 and each[1] * each[2] > 1}
    # The last map nearly always serves, and its gradient is the quickest to find.
    for tried in (list(maps)[-1:], list(maps)) if maps else ():
        found = gradients(partial(_logits, model, images, np.arange(2)), {n: ops.zeros(maps[n]) for n in tried})
        if used := [number for number in tried if ops.convert_to_numpy(found[number]).any()]:
            return used[-1], maps[used[-1]]
    raise UserError("Grad-CAM needs a feature map that the model's output depends on, and this model has none.")


def _scaled(heat: np.ndarray) -> np.ndarray:
    heat = np.maximum(heat, 0)
    return heat / np.maximum(heat.max(axis=(1, 2), keepdims=True), 1e-12)
