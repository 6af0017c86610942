"""Grad-CAM: where in an image the network found its answer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from PIL import Image

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.parallel import in_batches
from keras_resnet.data.views import bilinear, to_8_bit
from keras_resnet.errors import UserError
from keras_resnet.inference.keras_runtime import KerasRuntime, last_dense_call, run_batch
from keras_resnet.inference.runtimes import OUTPUT
from keras_resnet.models.heads import pooled_maps
from keras_resnet.models.introspection import is_own_classifier, last_dense
from keras_resnet.models.layers import SignedSqrt
from keras_resnet.models.names import FEATURES
from keras_resnet.runtime.private import recorded_calls
from keras_resnet.tasks import ImageLevel

SMALLEST_SIDE, LARGEST_SIDE = 224, 1024


class Photo(NamedTuple):
    view: np.ndarray
    # At the size at which it is drawn.
    picture: Image.Image
    # Its own height and width.
    size: tuple[int, int]


class HeatMaps:
    """Draws each photo under the heat map for its prediction. Matplotlib, which is slow to import, waits till then."""

    def __init__(self, runtime: KerasRuntime, task: ImageLevel) -> None:
        self.runtime, self.task, self.preprocessing = runtime, task, runtime.preprocessing
        self.heats = _explainer(runtime.model, self.preprocessing.shape)

    def prepare(self, pixels: np.ndarray) -> Photo:
        from keras_resnet.reports.drawing import resized

        picture = resized(to_8_bit(pixels, self.preprocessing.pixel_range), SMALLEST_SIDE, LARGEST_SIDE)
        return Photo(self.runtime.view(pixels), picture, pixels.shape[:2])

    def draw(self, photos: list[Photo]) -> Iterator[Image.Image]:
        from keras_resnet.reports.drawing import with_heat

        for batch in in_batches(photos, self.runtime.batch_size(len(photos))):
            views = [photo.view for photo in batch]
            columns = self.task.explained_column(self.runtime.network(len(views))(views)[OUTPUT])
            for heat, (_, picture, size) in zip(self.heats(np.stack(views), columns), batch, strict=True):
                yield with_heat(picture, _on_photo(heat, self.preprocessing, size, picture.size))


def grad_cam(model: keras.Model, views: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Heat maps from 0 to 1, for one column of the model's output each."""
    return _explainer(model, views.shape[1:])(views, chosen)


def _explainer(model: keras.Model, shape: tuple[int, ...]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A user's model is explained at the last feature map that its output uses."""
    if is_own_classifier(model):
        return partial(_in_closed_form, model, keras.Model(model.input, pooled_maps(model)))
    return partial(_by_gradients, model, *_last_map(model, shape))


def _in_closed_form(model: keras.Model, body: keras.Model, views: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """On all the feature maps that our classifier reads, at the finest one's size.

    Behind average pooling and one dense layer, a logit's gradient is that layer's kernel at every position.
    """
    maps = [np.asarray(x, np.float32) for x in keras.tree.flatten(run_batch(body, views, len(views)))]
    slopes = last_dense(model).layer.get_weights()[0][:, chosen]
    if isinstance(model.get_layer(FEATURES), SignedSqrt):
        pooled = np.abs(np.hstack([x.mean((1, 2)) for x in maps])).T
        slopes = slopes * (pooled / 2 + SignedSqrt.FLOOR) / (pooled + SignedSqrt.FLOOR) ** 1.5
    kernels = np.split(slopes, np.cumsum([x.shape[-1] for x in maps[:-1]], dtype=int))
    each = [np.einsum("nhwc,cn->nhw", x, kernel)[..., None] for x, kernel in zip(maps, kernels, strict=True)]
    return _scaled(np.sum([bilinear(x, *each[0].shape[1:3]) for x in each], 0)[..., 0])


def _by_gradients(
    model: keras.Model, call: int, shape: tuple[int, ...], views: np.ndarray, chosen: np.ndarray
) -> np.ndarray:
    images = ops.convert_to_tensor(views.astype(np.float32))
    with recorded_calls(model) as calls:
        model(images, training=False)
    maps = ops.convert_to_numpy(ops.cast(calls[call].output, "float32"))
    # One offset for all of a channel's positions gets the sum of their gradients, which is Grad-CAM's weight.
    offsets = {call: ops.zeros((len(views), 1, 1, shape[-1]))}
    weights = ops.convert_to_numpy(_gradients(partial(_logits, model, images, chosen), offsets)[call])
    return _scaled((maps * weights).sum(-1))


def _logits(model: keras.Model, images: Any, chosen: np.ndarray, offsets: dict[int, Any]) -> Any:
    """The sum of each image's logit for its chosen column. A confident softmax has no gradient left."""
    with recorded_calls(model, offsets) as calls:
        scores = keras.tree.flatten(model(images, training=False))[0]
    columns = scores.shape[-1]
    if dense := last_dense_call(calls, columns):
        scores = ops.matmul(ops.cast(dense.inputs, "float32"), ops.cast(dense.layer.kernel, "float32"))
    # One unit that gives two columns is the evidence for the second.
    weights = 2.0 * chosen[:, None] - 1 if scores.shape[-1] < columns else chosen[:, None] == np.arange(columns)
    return ops.sum(ops.cast(scores, "float32") * weights.astype(np.float32))


def _last_map(model: keras.Model, shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The number of the call that makes it, and its shape. A head on an early stage leaves the later ones unused."""
    images = ops.convert_to_tensor(np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype(np.float32))
    with recorded_calls(model) as calls:
        model(images, training=False)
    shapes = {number: tuple(getattr(call.output, "shape", ())) for number, call in enumerate(calls)}
    maps = {number: each for number, each in shapes.items() if len(each) == 4 and each[1] * each[2] > 1}
    # The last map nearly always serves, and its gradient is the quickest to find.
    for tried in (list(maps)[-1:], list(maps)) if maps else ():
        found = _gradients(partial(_logits, model, images, np.zeros(2, int)), {n: ops.zeros(maps[n]) for n in tried})
        if used := [number for number in tried if ops.convert_to_numpy(found[number]).any()]:
            return used[-1], maps[used[-1]]
    raise UserError("Grad-CAM needs a feature map that the model's output depends on, and this model has none.")


def _scaled(heat: np.ndarray) -> np.ndarray:
    heat = np.maximum(heat, 0)
    return heat / np.maximum(heat.max(axis=(1, 2), keepdims=True), 1e-12)


def _gradients(function: Callable[[Any], Any], at: Any) -> Any:
    """Of a scalar function, with the structure of `at`. They are zero where it doesn't depend on that."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(function)(at)
    import tensorflow as tf

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value = function(at)
    return tape.gradient(value, at, unconnected_gradients="zero")


def _on_photo(
    heat: np.ndarray, preprocessing: Preprocessing, original: tuple[int, int], size: tuple[int, int]
) -> np.ndarray:
    """Undo the view's crop, stretch or bars. What the network never saw is cold."""
    (rows, columns), height, width = preprocessing.resized(*original), preprocessing.height, preprocessing.width
    on_view = Image.fromarray(bilinear(heat[None, ..., None], height, width)[0, ..., 0])
    box = ((width - columns) / 2, (height - rows) / 2, (width + columns) / 2, (height + rows) / 2)
    return np.asarray(on_view.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR))
