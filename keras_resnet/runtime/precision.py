"""Choose precision and compilation for the device at hand, and scale the loss for float16."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from keras_resnet.config.stored import RuntimeRecord
from keras_resnet.errors import UserError
from keras_resnet.runtime.hardware import bfloat16_is_native, find_gpus, refuse_cpu_fallback
from keras_resnet.runtime.private import onednn_is_on

# NVIDIA cards have bfloat16 tensor cores from this compute capability on.
BFLOAT16_CAPABILITY = 8.0


def choose_runtime(precision: str | None = None, xla: bool | None = None) -> RuntimeRecord:
    """For training, which stops here if the machine has a GPU that the backend can't use."""
    runtime = _runtime(precision, xla)
    if not find_gpus():
        refuse_cpu_fallback()
    return runtime


def _runtime(precision: str | None, xla: bool | None = None) -> RuntimeRecord:
    backend = keras.backend.backend()
    if backend not in ("tensorflow", "jax"):
        raise UserError(f"KERAS_BACKEND is {backend}. Set it to tensorflow or jax.")
    gpu = next(iter(find_gpus()), None)
    if xla is None:
        # Without XLA, JAX would run op by op.
        xla = gpu is not None or backend == "jax"
    onednn = backend == "tensorflow" and not (gpu or xla) and onednn_is_on()
    if precision is None:
        precision = "mixed" if gpu or (onednn and bfloat16_is_native()) else "float32"
    if precision == "mixed":
        precision = "mixed_float16" if gpu and gpu.compute_capability < BFLOAT16_CAPABILITY else "mixed_bfloat16"
    device = gpu.name if gpu else "CPU"
    return RuntimeRecord.of(
        {"backend": backend, "device": device, "precision": precision, "xla": xla, "onednn": onednn}
    )


def runtime_of(network: keras.Model, xla: bool) -> RuntimeRecord:
    """What a model that the user built and compiled runs with."""
    policy = network.dtype_policy.name
    return _runtime(policy if policy.startswith("mixed") else "float32", xla)


def requested_precision(precision: str | None) -> str | None:
    """A global policy that the user has set wins over the device's default."""
    current = keras.config.dtype_policy().name
    return precision or (None if current == "float32" else current)


def builder_precision(precision: str | None) -> str:
    """By default bfloat16 on a GPU that has it, and otherwise float32.

    On a CPU, predictions should be exact. And float16 needs loss scaling, which Keras leaves out as soon as the user
    puts the model inside one of their own.
    """
    if precision is None and (policy := requested_precision(None)):
        return policy
    bfloat16 = any(gpu.compute_capability >= BFLOAT16_CAPABILITY for gpu in find_gpus()[:1])
    return _runtime(precision or ("mixed" if bfloat16 else "float32")).precision


@contextmanager
def policy_scope(precision: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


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
