"""Stop two habits from `keras.applications` that would otherwise score at chance without a word.

XLA drops assertions, and a model around ours calls our layers' Python only to trace them. But `fit` resets every
layer's metrics before an epoch and reads them after it, outside the compiled step. The checks run there.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.errors import UserError
from keras_resnet.runtime import private

# Bicubic resizing takes pixels from 0 to 1 a little past 1.
UNIT_RANGE = 1.5
# One pixel in this many, along each side, is enough to show fractions.
SAMPLE_STEP = 5

DIVIDED = (
    "The network got pixels no greater than 1, as if divided by 255. It takes pixels from 0 to 255, and normalises "
    "them itself. Remove the division, the Rescaling layer or preprocess_input before it, and train again."
)
MULTIPLIED = (
    "The model multiplies its input before the network, so it takes pixels from 0 to 1, and it would be given 0 to "
    "255. Leave out that layer: the network's weights stay right."
)
FROZEN = (
    "The network is frozen with random weights, so it can't learn. Unlike keras.applications, the builders load no "
    'weights by default: pass weights="imagenet". If random features are what you want, pass weights=None.'
)


class EpochHook(keras.metrics.Metric):
    """Calls back before and after an epoch. It has no state, and adds nothing to the logs."""

    def __init__(
        self, name: str, before: Callable[[], None] | None = None, after: Callable[[], None] | None = None
    ) -> None:
        super().__init__(name=name)
        self.before, self.after = before, after

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """A custom `train_step` often updates every metric."""

    def reset_state(self) -> None:
        if self.before and private.runs_eagerly():
            self.before()

    def result(self) -> dict[str, Any]:
        if self.after and private.runs_eagerly():
            self.after()
        return {}


class _Reached(BaseException):
    """Ends a probe at the network's first layer. Keras would rewrite an `Exception`."""


_probing = ContextVar("probing", default=False)


class PixelWatch:
    """Pixels count as divided if a whole epoch has fractions and nothing above 1. Dark images have one or neither."""

    def __init__(self, layer_name: str, divided: bool | None = None) -> None:
        self._divided, self._in_eager_step = divided, False
        with keras.name_scope(layer_name):
            # Training batches with a pixel above 1, and with fractions. Each replica counts its own, as for a metric.
            self.counts = keras.Variable(
                "zeros",
                shape=(2,),
                dtype="float32",
                trainable=False,
                autocast=False,
                aggregation="sum",
                synchronization="on_read",
                name="pixel_counts",
            )

    def see(self, pixels: Any) -> None:
        """Only a training step gets the extra ops, so a graph for prediction or export has none."""
        if _probing.get() and private.runs_eagerly():
            raise _Reached(float(ops.max(pixels)))
        if private.is_differentiating():
            pixels = ops.stop_gradient(ops.cast(pixels, "float32"))
            sample = pixels[:, ::SAMPLE_STEP, ::SAMPLE_STEP]
            found = ops.stack([ops.max(pixels) > UNIT_RANGE, ops.any(sample != ops.floor(sample))])
            self.counts.assign_add(ops.cast(found, "float32"))
            self._in_eager_step = private.runs_eagerly()

    @property
    def divided(self) -> bool | None:
        """By the last epoch of `fit`, or by the steps of a custom loop. None if nothing is known."""
        counted = self._counted()
        return counted if counted is False or self._divided is None else self._divided

    def end_epoch(self) -> None:
        # With `run_eagerly`, each step reads the metrics too, and one dark batch proves nothing.
        if self._in_eager_step:
            self._in_eager_step = False
        elif (counted := self._counted()) is not None:
            self._divided = counted
            self.counts.assign(np.zeros(2, np.float32))
            if counted:
                raise UserError(DIVIDED)

    def _counted(self) -> bool | None:
        bright, fractions = self.counts.numpy() if private.runs_eagerly() else (0, 0)
        return not bright if bright or fractions else None


def kernel_sample(layer: keras.Layer) -> list[float]:
    """A few values, which change as soon as the layer trains or weights are loaded."""
    return layer.kernel.numpy().ravel()[:4].tolist()


def check_input_scale(model: keras.Model, pixels: np.ndarray) -> None:
    """Follow bright `pixels` through the user's layers, as far as the network."""
    token = _probing.set(True)
    try:
        model(pixels.astype(np.float32), training=False)
    except _Reached as reached:
        (brightest,) = reached.args
        if not UNIT_RANGE < brightest < 100 * 255:
            raise UserError(DIVIDED if brightest <= UNIT_RANGE else MULTIPLIED) from None
    finally:
        _probing.reset(token)
