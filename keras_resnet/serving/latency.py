"""The time that one image takes in the served network, on this machine's CPU."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def median_ms(call: Callable[[], Any], seconds: float = 0.5) -> float:
    call()
    call()
    times: list[float] = []
    while len(times) < 5 or (sum(times) < seconds and len(times) < 200):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def serving_latency_ms(model: keras.Model) -> float:
    """The folded graph that an export holds. On JAX, where there may be no TensorFlow, the compiled model."""
    image = np.zeros((1, *model.input_shape[1:]), np.float32)
    if keras.backend.backend() != "tensorflow":
        return median_ms(lambda: model.predict_on_batch(image))
    import tensorflow as tf

    from keras_resnet.serving.graph.frozen import freeze

    with tf.device("CPU"):
        network, tensor = freeze(model, image.shape[1:]).function(outputs=1), tf.constant(image)
        return median_ms(lambda: network(tensor))
