"""The time that one image takes in the served network, on this machine's CPU."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_resnet.errors import UserError


def median_ms(call: Callable[[], Any], seconds: float = 0.5) -> float:
    call()
    call()
    times: list[float] = []
    while len(times) < 5 or (sum(times) < seconds and len(times) < 200):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def serving_latency_ms(model: keras.Model, shape: tuple[int, ...] | None = None) -> float:
    """The folded graph that an export holds. On JAX, where there may be no TensorFlow, the compiled model."""
    image = np.zeros((1, *(shape or model.input_shape[1:])), np.float32)
    if keras.backend.backend() != "tensorflow":
        return median_ms(_on_jax_cpu(model, image))
    import tensorflow as tf

    from keras_resnet.inference.frozen import freeze

    with tf.device("CPU"):
        network, tensor = freeze(model, image.shape[1:]).function(outputs=1), tf.constant(image)
        return median_ms(lambda: network(tensor))


def _on_jax_cpu(model: keras.Model, image: np.ndarray) -> Callable[[], Any]:
    """JAX computes where the arguments are, so the weights are copied to the CPU."""
    import jax

    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise UserError("Latency is timed on the CPU. Add it to JAX_PLATFORMS, as in cuda,cpu.") from None
    weights = [[each.value for each in kind] for kind in (model.trainable_variables, model.non_trainable_variables)]
    arguments = jax.device_put((*weights, image), cpu)
    forward = jax.jit(lambda *given: model.stateless_call(*given, training=False)[0])
    return lambda: forward(*arguments).block_until_ready()
