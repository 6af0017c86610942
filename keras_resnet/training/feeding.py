"""Keep the device busy: batches are made and copied ahead, and several steps run between two waits for the host."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_resnet.config.runtime import Runtime
from keras_resnet.data.loader import Loader
from keras_resnet.data.parallel import ahead


def fit_steps(
    model: keras.Model,
    loader: Loader,
    steps: range,
    runtime: Runtime,
    callback: keras.callbacks.Callback,
    steps_per_execution: Callable[[], int] = lambda: 1,
) -> None:
    """Run `model.fit` on the batches of these steps, until the callback stops it. That sees one batch an execution.

    Keras's own `steps_per_execution` is a constant. It would run past the end of an epoch, and on JAX it compiles
    the step a second time for a remainder.
    """
    alone, on_jax = runtime.devices == 1, runtime.backend == "jax"
    # With several devices, Keras splits each batch and sends the parts.
    send = keras.ops.convert_to_tensor if alone else lambda array: array
    batches = ahead(lambda step: tuple(map(send, loader.at(step))), steps)
    # On one device, tf.data would take the batches back to the host.
    direct = alone and not on_jax
    model.make_train_function()
    one_step = model.train_function

    def several_steps(*arguments: Any) -> Any:
        for _ in range(steps_per_execution()):
            result = one_step(batches) if direct else one_step(*arguments)
            # JAX passes the variables from step to step.
            arguments = (result[1], arguments[1]) if on_jax else arguments
        return result

    data = (
        batches
        if on_jax
        else _dataset(loader, steps, itertools.repeat(tuple(loader.at(steps[0]))) if direct else batches)
    )
    model.train_function = several_steps
    try:
        model.fit(data, steps_per_epoch=len(steps), callbacks=[callback], shuffle=False, verbose=0)
    finally:
        model.train_function = one_step


def _dataset(loader: Loader, steps: range, batches: Iterator[Any]) -> Any:
    import tensorflow as tf

    signature = tuple(
        tf.TensorSpec([a if a == b else None for a, b in zip(x.shape, y.shape, strict=True)], x.dtype)
        for x, y in zip(loader.at(steps[0]), loader.at(steps[-1]), strict=True)
    )
    # Autotuning can hold the end of the data back for seconds.
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=signature).with_options(options)
