"""Data parallelism on the backends' own engines: tf.distribute, and JAX's sharding and distributed runtime."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras

from keras_resnet.errors import UserError
from keras_resnet.runtime.private import loss_tracker

# Keras's own names for a JAX cluster.
ADDRESS = "KERAS_DISTRIBUTION_JOB_ADDRESSES"
HOSTS = "KERAS_DISTRIBUTION_NUM_PROCESSES"
HOST = "KERAS_DISTRIBUTION_PROCESS_ID"


@dataclass(frozen=True)
class Devices:
    count: int = 1
    host: int = 0
    hosts: int = 1
    engine: Any = None

    def building(self) -> AbstractContextManager[Any]:
        return self.engine.scope() if self.engine else nullcontext()

    def training(self) -> AbstractContextManager[Any]:
        """A TensorFlow model remembers its strategy. Its scope would also pull in the model that validates."""
        return self.building() if keras.backend.backend() == "jax" else nullcontext()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Step out of JAX's scope, to work on this host's first device."""
        previous = keras.distribution.distribution()
        keras.distribution.set_distribution(None)
        try:
            yield
        finally:
            keras.distribution.set_distribution(previous)

    def wait_for_all_hosts(self, reason: str) -> None:
        if self.hosts > 1:
            from jax.experimental import multihost_utils

            multihost_utils.sync_global_devices(reason)


@functools.cache
def find_devices() -> Devices:
    """All local accelerators, and on JAX those of the other hosts too. Call it before any other work on devices."""
    hosts = int(os.environ.get(HOSTS, 1))
    if keras.backend.backend() == "jax":
        return _jax_devices(hosts)
    cluster = json.loads(os.environ.get("TF_CONFIG", "{}")).get("cluster", {})
    # Keras's `fit` fails under MultiWorkerMirroredStrategy.
    if hosts > 1 or sum(map(len, cluster.values())) > 1:
        raise UserError("Training on several hosts needs JAX. Set KERAS_BACKEND=jax; see docs/performance.md.")
    import tensorflow as tf

    found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return Devices(len(found), engine=tf.distribute.MirroredStrategy(found) if len(found) > 1 else None)


def _jax_devices(hosts: int) -> Devices:
    import jax

    if hosts > 1 and not jax.distributed.is_initialized():
        if not (os.environ.get(ADDRESS) and os.environ.get(HOST)):
            raise UserError(f"With {HOSTS} set, also set {ADDRESS} to the first host's address:port, and {HOST}.")
        address = os.environ[ADDRESS].split(",")[0]
        # By default the coordinator would listen on every interface.
        jax.distributed.initialize(
            address,
            hosts,
            int(os.environ[HOST]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    if jax.device_count() == 1:
        return Devices()
    engine = keras.distribution.DataParallel(devices=jax.devices(), auto_shard_dataset=False)
    return Devices(jax.device_count(), jax.process_index(), jax.process_count(), engine)


class CompiledReplicas(keras.Model):
    """Keeps XLA on under MirroredStrategy, where Keras turns it off, for all but the all-reduce and the update."""

    def make_train_function(self, force: bool = False) -> None:
        import tensorflow as tf

        self._compiled_pass = tf.function(self._forward_and_backward, jit_compile=True)
        super().make_train_function(force)

    def _forward_and_backward(self, x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
        import tensorflow as tf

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
