"""Keep the device busy: batches are made and copied ahead, and several steps run between two waits for the host."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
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
    from_the_start = partial(ahead, lambda step: tuple(map(send, loader.at(step))), steps)
    batches = from_the_start()
    # On one device, tf.data would take the batches back to the host.
    direct = alone and not on_jax

    def several_steps(one_step: Callable[..., Any], *arguments: Any) -> Any:
        for _ in range(steps_per_execution()):
            result = one_step(batches) if direct else one_step(*arguments)
            # JAX passes the variables from step to step.
            arguments = (result[1], arguments[1]) if on_jax else arguments
        return result

    def wrap(logs: Any) -> None:
        model.train_function = partial(several_steps, model.train_function)

    data: Any = batches
    if not on_jax:
        # Keras opens a dataset more than once, and what a discarded iterator has read ahead must not be lost.
        data = _dataset(
            loader, steps, partial(itertools.repeat, tuple(loader.at(steps[0]))) if direct else from_the_start
        )
    # `fit` makes the step only after it has built the metrics, which JAX's shardings must include.
    callbacks = [keras.callbacks.LambdaCallback(on_train_begin=wrap), callback]
    model.fit(data, steps_per_epoch=len(steps), callbacks=callbacks, shuffle=False, verbose=0)
    model.train_function = model.train_function.args[0]


def _dataset(loader: Loader, steps: range, batches: Callable[[], Iterator[Any]]) -> Any:
    import tensorflow as tf

    signature = tuple(
        tf.TensorSpec([a if a == b else None for a, b in zip(x.shape, y.shape, strict=True)], x.dtype)
        for x, y in zip(loader.at(steps[0]), loader.at(steps[-1]), strict=True)
    )
    # Autotuning can hold the end of the data back for seconds.
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_generator(batches, output_signature=signature).with_options(options)
