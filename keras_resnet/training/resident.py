"""A small data set that stays in the GPU's memory, and is cropped and mirrored there."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.config.runtime import Runtime
from keras_resnet.data.augmentation import Samples, shift_offsets
from keras_resnet.data.loader import Loader

MAX_BYTES = 2**30


def is_faster(runtime: Runtime) -> bool:
    """On a CPU the images are already where the model is. On a GPU, only XLA can gather uint8."""
    return runtime.device != "CPU" and runtime.xla


def fits_on_device(loader: Loader) -> bool:
    recipe, store = loader.recipe, loader.split.array_of(loader.plan.preprocessing.shape)
    return recipe.crop == "shift" and not recipe.alters_pixels and store is not None and store.nbytes <= MAX_BYTES


class CropIndices(Loader):
    """In place of each cropped image: its number in the store, the rows to take, and the columns. Padding is -1."""

    def samples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> Samples:
        draws, reach = self.draws(step)[0], self.recipe.shift
        starts = shift_offsets(reach, draws[:, 1:])
        padding: dict[str, Any] = {"constant_values": -1} if self.fill else {"mode": "symmetric"}
        rows, columns = (
            np.pad(np.arange(side), reach, **padding)[starts[:, [axis]] + np.arange(side)]
            for axis, side in enumerate(self.plan.preprocessing.shape[:2])
        )
        columns = np.where(self.flips(chosen, step, draws[:, 0])[:, None], columns[:, ::-1], columns)
        return Samples(np.column_stack([self.split.rows[chosen], rows, columns]).astype(np.int32), targets)


class ResidentImages(keras.layers.Layer):
    """Holds the images, and turns crop indices into pixels."""

    def __init__(self, indices: CropIndices) -> None:
        super().__init__(dtype="float32")
        images = np.asarray(indices.split.store)
        self.height, self.width, channels = images.shape[1:]
        self.fill = indices.fill
        # A variable, because a compiler would copy a constant into the program.
        self.pixels = keras.Variable(images.reshape(-1, channels), dtype="uint8", trainable=False, aggregation="none")

    def call(self, indices: Any) -> Any:
        image = indices[:, :1, None]
        rows, columns = indices[:, 1 : 1 + self.height, None], indices[:, None, 1 + self.height :]
        places = (image * self.height + ops.maximum(rows, 0)) * self.width + ops.maximum(columns, 0)
        views = ops.cast(ops.take(self.pixels, places, axis=0), "float32")
        if not self.fill:
            return views
        return ops.where(ops.minimum(rows, columns)[..., None] < 0, ops.array(self.fill, "float32"), views)


def fed_by(indices: CropIndices, inputs: Any, outputs: Any) -> tuple[Any, Any]:
    """The input and output of the same network, taking crop indices in place of pixels."""
    images = ResidentImages(indices)
    given = keras.Input((1 + images.height + images.width,), dtype="int32")
    return given, keras.Model(inputs, outputs)(images(given))
