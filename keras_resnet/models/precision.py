"""Choose precision and compilation for the device at hand."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from keras_resnet.config.runtime import Runtime
from keras_resnet.errors import UserError
from keras_resnet.models.processor import bfloat16_is_native, onednn_is_on

# NVIDIA cards have bfloat16 tensor cores from this compute capability on.
BFLOAT16_CAPABILITY = 8.0


def first_gpu() -> tuple[str, float] | None:
    """The first GPU's name and compute capability."""
    if keras.backend.backend() == "jax":
        import jax

        device = jax.local_devices()[0]
        capability = str(getattr(device, "compute_capability", ""))
        if device.platform != "gpu":
            return None
        return device.device_kind, float(capability) if capability[:1].isdigit() else 0
    import tensorflow as tf

    for device in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(device)
        major, minor = details.get("compute_capability", (0, 0))
        return details.get("device_name", "GPU"), major + minor / 10
    return None


def choose_runtime(precision: str | None = None, xla: bool | None = None) -> Runtime:
    backend = keras.backend.backend()
    if backend not in ("tensorflow", "jax"):
        raise UserError(f"KERAS_BACKEND is {backend}. Set it to tensorflow or jax.")
    gpu = first_gpu()
    if xla is None:
        # Without XLA, JAX would run op by op.
        xla = gpu is not None or backend == "jax"
    onednn = backend == "tensorflow" and not (gpu or xla) and onednn_is_on()
    if precision is None:
        precision = "mixed" if gpu or (onednn and bfloat16_is_native()) else "float32"
    if precision == "mixed":
        precision = "mixed_float16" if gpu and gpu[1] < BFLOAT16_CAPABILITY else "mixed_bfloat16"
    device = gpu[0] if gpu else "CPU"
    return Runtime.of({"backend": backend, "device": device, "precision": precision, "xla": xla, "onednn": onednn})


def requested_precision(precision: str | None) -> str | None:
    """A global policy that the user has set wins over the device's default."""
    current = keras.config.dtype_policy().name
    return precision or (None if current == "float32" else current)


def builder_precision(precision: str | None) -> str:
    """A builder's model also predicts, and on a CPU its answers should be exact, so there it stays float32."""
    if precision is None and (policy := requested_precision(None)):
        return policy
    return choose_runtime(precision or ("mixed" if first_gpu() else "float32")).precision


@contextmanager
def policy_scope(precision: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)
