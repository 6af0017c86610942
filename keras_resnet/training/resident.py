"""A small data set that stays in the GPU's memory, and is cropped and mirrored there."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.config.runtime import Runtime
from keras_resnet.data.augmentation import shift_offsets
from keras_resnet.training.batches import AugmentedBatches, Batches

MAX_BYTES = 2**30


def pays(runtime: Runtime) -> bool:
    """On a CPU the images are already where the model is."""
    return runtime.device != "CPU"


def can_reside(batches: Batches) -> bool:
    recipe, store = batches.recipe, batches.split.array_of(batches.plan.preprocessing.shape)
    return (
        isinstance(batches, AugmentedBatches)
        and recipe.crop == "shift"
        and not recipe.alters_pixels
        and store is not None
        and store.nbytes <= MAX_BYTES
    )


class Picks(AugmentedBatches):
    """The views of `AugmentedBatches`, each as its image's number, its rows and its columns. Padding is -1."""

    input_dtype = np.int32

    def examples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        draws, reach = self._draws(step)[0], self.recipe.shift
        starts = shift_offsets(reach, draws[:, 1:])
        padding: dict[str, Any] = {"constant_values": -1} if self.fill else {"mode": "symmetric"}
        rows, columns = (
            np.pad(np.arange(side), reach, **padding)[starts[:, [axis]] + np.arange(side)]
            for axis, side in enumerate(self.plan.preprocessing.shape[:2])
        )
        self._mirror(columns[:, None], chosen, step, draws[:, 0])
        return np.column_stack([self.split.rows[chosen], rows, columns]), targets


class ResidentImages(keras.layers.Layer):
    """Turns picks into pixels."""

    def __init__(self, picks: Picks) -> None:
        super().__init__(dtype="float32")
        images = np.asarray(picks.split.store)
        self.height, self.width, channels = images.shape[1:]
        self.fill = picks.fill
        # A variable, because a compiler would copy a constant into the program.
        self.pixels = keras.Variable(images.reshape(-1, channels), dtype="uint8", trainable=False, aggregation="none")

    def call(self, picks: Any) -> Any:
        image = picks[:, :1, None]
        rows, columns = picks[:, 1 : 1 + self.height, None], picks[:, None, 1 + self.height :]
        places = (image * self.height + ops.maximum(rows, 0)) * self.width + ops.maximum(columns, 0)
        views = ops.cast(ops.take(self.pixels, places, axis=0), "float32")
        if not self.fill:
            return views
        return ops.where(ops.minimum(rows, columns)[..., None] < 0, ops.array(self.fill, "float32"), views)


def fed_by(picks: Picks, inputs: Any, outputs: Any) -> tuple[Any, Any]:
    """The input and output of the same network, taking picks in place of pixels."""
    images = ResidentImages(picks)
    given = keras.Input((1 + images.height + images.width,), dtype="int32")
    return given, keras.Model(inputs, outputs)(images(given))
