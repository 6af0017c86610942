"""Keep XLA on under MirroredStrategy, where Keras turns it off."""

from typing import Any

import keras
import tensorflow as tf

from keras_resnet.runtime.private import loss_tracker


class CompiledReplicas(keras.Model):
    """Each replica's forward and backward pass is one compiled function. Only the all-reduce and update are not."""

    def make_train_function(self, force: bool = False) -> None:
        self._compiled_pass = tf.function(self._forward_and_backward, jit_compile=True)
        super().make_train_function(force)

    def _forward_and_backward(self, x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
        with tf.GradientTape() as tape:
            logits = self(x, training=True)
            loss = self.compute_loss(x, y, logits, weights)
            scaled = self.optimizer.scale_loss(loss)
        return loss, logits, tape.gradient(scaled, self.trainable_weights)

    def train_step(self, data: Any) -> dict[str, Any]:
        x, y, weights = data
        loss, logits, gradients = self._compiled_pass(x, y, weights)
        self.optimizer.apply(gradients, self.trainable_weights)
        # Keras has divided the loss by the number of replicas.
        loss_tracker(self).update_state(loss * self.distribute_strategy.num_replicas_in_sync)
        return self.compute_metrics(x, y, logits, weights)
