"""The few layers that Keras lacks. Importing this module registers them for loading."""

from typing import Any

import keras
from keras import ops

register = keras.saving.register_keras_serializable(package="keras_resnet")


@register
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """The stock layer's numbers from TensorFlow's single fused kernel, which Keras never uses."""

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
        # Mixed precision goes with XLA, which fuses the stock layer by itself.
        return (
            keras.backend.backend() == "tensorflow"
            and self.compute_dtype == "float32"
            and len(inputs.shape) == 4
            and self.axis in (-1, 3)
            and self.scale
            and self.center
            and not (self.synchronized or self.renorm)
        )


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
