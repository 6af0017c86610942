"""The few layers that Keras lacks. Importing this module registers them for loading."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_resnet.config.model import ModelRecord
from keras_resnet.errors import UserError
from keras_resnet.models.own_fit import FROZEN, EpochHook, PixelWatch, begin_fit, kernel_sample
from keras_resnet.runtime.hardware import bfloat16_is_native, single_images_are_slow
from keras_resnet.runtime.private import running_fit

register = keras.saving.register_keras_serializable(package="keras_resnet")


@register
class RecordedRescaling(keras.layers.Rescaling):
    """The stock layer, carrying its network's record. A layer's config survives saving, cloning and nesting."""

    def __init__(
        self,
        scale: Any,
        offset: Any,
        record: ModelRecord | dict[str, Any],
        *,
        watched: bool = True,
        trained_on_divided_pixels: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """`watched` is not saved: a file is loaded for the user's own `fit`, whoever wrote it."""
        super().__init__(scale, offset, **kwargs)
        self.record = ModelRecord.model_validate(record)
        # Whether the user named the classes for this model, and they did not come with its weights.
        self.names_are_given = False
        self.watch = PixelWatch(self.name, trained_on_divided_pixels) if watched else None

    def call(self, inputs: Any) -> Any:
        if self.watch:
            self.watch.see(inputs)
        return super().call(inputs)

    @property
    def variables(self) -> list[keras.Variable]:
        """Like a seed, the counts go through JAX's steps, and are no weights."""
        return [self.watch.counts] if self.watch else []

    @property
    def metrics(self) -> list[keras.Metric]:
        return [EpochHook("pixel_range_check", self._begin_epoch, self.watch.end_epoch)] if self.watch else []

    def _begin_epoch(self) -> None:
        if (fit := running_fit()) and fit.begins:
            begin_fit(self, fit)

    def get_config(self) -> dict[str, Any]:
        mark = {"trained_on_divided_pixels": True} if self.watch and self.watch.divided else {}
        return {**super().get_config(), "record": self.record.model_dump(mode="json"), **mark}


@register
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """The stock layer's numbers from TensorFlow's single fused kernel, which Keras never uses.

    A `frozen` layer keeps its weights and statistics, whatever is assigned to `trainable` on it or on its model.
    """

    _frozen = False

    def __init__(self, *args: Any, frozen: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if frozen:
            self.frozen = True

    @property
    def frozen(self) -> bool:
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._frozen = value
        self.trainable = not value

    @keras.layers.Layer.trainable.setter
    def trainable(self, value: bool) -> None:
        keras.layers.Layer.trainable.fset(self, value and not self._frozen)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "frozen": self.frozen}

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if mask is not None or not self._can_fuse(inputs):
            return super().call(inputs, training=training, mask=mask)
        import tensorflow as tf

        fused = tf.compat.v1.nn.fused_batch_norm
        if not (training and self.trainable):
            statistics = (self.moving_mean.value, self.moving_variance.value)
            return fused(inputs, self.gamma.value, self.beta.value, *statistics, self.epsilon, is_training=False)[0]
        outputs, mean, variance = fused(inputs, self.gamma.value, self.beta.value, epsilon=self.epsilon)
        # The kernel reports the unbiased variance; Keras tracks the biased one.
        count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), "float32")
        for moving, value in (self.moving_mean, mean), (self.moving_variance, variance * ((count - 1) / count)):
            moving.assign(moving * self.momentum + value * (1 - self.momentum))
        return outputs

    def _can_fuse(self, inputs: Any) -> bool:
        # Other mixed precision goes with XLA, which fuses the stock layer by itself.
        return (
            keras.backend.backend() == "tensorflow"
            and (self.compute_dtype == "float32" or (self.compute_dtype == "bfloat16" and bfloat16_is_native()))
            and len(inputs.shape) == 4
            and self.axis in (-1, 3)
            and self.scale
            and self.center
            and not (self.synchronized or self.renorm)
        )


_kernels_are_constant = ContextVar("kernels_are_constant", default=False)


@contextmanager
def tracing_for_constants() -> Iterator[None]:
    """For a graph whose kernels will be frozen, and which therefore needs no second image."""
    token = _kernels_are_constant.set(True)
    try:
        yield
    finally:
        _kernels_are_constant.reset(token)


@register
class DirectConv2D(keras.layers.Conv2D):
    """The stock layer, steered around two slow paths of TensorFlow on a CPU.

    With `random_start`, a `kernel_sample` of its random weights, it refuses to be frozen while it still has them.
    """

    def __init__(self, *args: Any, random_start: list[float] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.random_start = random_start

    @property
    def metrics(self) -> list[keras.Metric]:
        return [EpochHook("frozen_weights_check", before=self.check_not_frozen)] if self.random_start else []

    def check_not_frozen(self) -> None:
        if self.random_start and not self.trainable and kernel_sample(self) == list(self.random_start):
            raise UserError(FROZEN)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"random_start": list(self.random_start)} if self.random_start else {})

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        if keras.backend.backend() != "tensorflow":
            return super().convolution_op(inputs, kernel)
        import tensorflow as tf

        if self.groups > 1 and not _kernels_are_constant.get():
            # Keras gives this to XLA, which has its gradient. TF Serving has no XLA, but needs no gradient.
            return super().convolution_op(inputs, kernel)
        convolve = partial(
            tf.nn.conv2d,
            filters=kernel,
            strides=self.strides,
            padding=self.padding.upper(),
            dilations=self.dilation_rate,
        )
        return _never_alone(convolve, inputs)


def _never_alone(convolve: Callable[[Any], Any], inputs: Any) -> Any:
    """Where a single image is slow, convolve two of it."""
    if _kernels_are_constant.get() or inputs.shape[0] not in (None, 1) or not single_images_are_slow():
        return convolve(inputs)
    import tensorflow as tf

    count = tf.shape(inputs)[0]
    # Not a pad, which TensorFlow would merge into the convolution. Larger batches pass both ops uncopied.
    outputs = convolve(tf.tile(inputs, [tf.where(tf.equal(count, 1), 2, 1), 1, 1, 1]))
    return tf.ensure_shape(tf.slice(outputs, [0] * 4, [count, -1, -1, -1]), [inputs.shape[0], *outputs.shape[1:]])


@register
class ZeroPadShortcut(keras.layers.Layer):
    """Option A: every `stride`-th pixel, with zeros in the new channels."""

    def __init__(self, channels: int, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.channels = channels
        self.stride = stride

    def call(self, inputs: Any) -> Any:
        if self.stride > 1:
            inputs = ops.max_pool(inputs, 1, self.stride, data_format="channels_last")
        return ops.pad(inputs, [(0, 0), (0, 0), (0, 0), (0, self.channels - inputs.shape[-1])])

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        sides = (side and -(-side // self.stride) for side in input_shape[1:3])
        return (input_shape[0], *sides, self.channels)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "channels": self.channels, "stride": self.stride}


@register
class SignedSqrt(keras.layers.Layer):
    """Evens out pooled features, of which a few are large and most are near zero. Its slope at zero is finite."""

    FLOOR = 1e-3

    def call(self, inputs: Any) -> Any:
        return inputs / ops.sqrt(ops.abs(inputs) + self.FLOOR)
