"""Dynamic loss scaling for float16 that is also right on several GPUs."""

from collections.abc import Sequence
from typing import Any

import keras


@keras.saving.register_keras_serializable("keras_resnet")
class AllReplicasLossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Under tf.distribute, Keras checks only the first replica's gradients, and does so before they are summed."""

    def check_finite(self, grads: Sequence[Any]) -> Any:
        finite = super().check_finite(grads)
        # JAX's gradients are already those of the whole batch.
        if keras.backend.backend() != "tensorflow":
            return finite
        import tensorflow as tf

        replicas = tf.distribute.get_replica_context()
        if replicas is None or replicas.num_replicas_in_sync == 1:
            return finite
        return tf.equal(replicas.all_reduce("SUM", tf.cast(~finite, tf.float32)), 0)


def loss_scaled(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.LossScaleOptimizer:
    """Add dynamic loss scaling, which float16 needs. A step is skipped if it overflows on any device."""
    return AllReplicasLossScaleOptimizer(optimizer, name="loss_scale_optimizer")
