"""Look inside any Keras model while it runs: nested, Sequential or subclassed, where no graph leads to a layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras

from keras_resnet.runtime.private import all_layers


@dataclass(frozen=True)
class Call:
    layer: keras.Layer
    inputs: Any
    output: Any


@contextmanager
def recording(model: keras.Model, offsets: dict[int, Any] | None = None) -> Iterator[list[Call]]:
    """The calls of the model's innermost layers, in order. `offsets` are added to the outputs of those calls."""
    calls: list[Call] = []

    def record(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if offsets and len(calls) in offsets:
            output = output + keras.ops.cast(offsets[len(calls)], output.dtype)
        calls.append(Call(layer, args[0] if args else kwargs.get("inputs"), output))
        return output

    layers = {layer: vars(layer).get("call") for layer in all_layers(model) if len(all_layers(layer)) == 1}
    try:
        # On these instances alone, and past Keras's tracking of attributes.
        for layer in layers:
            vars(layer)["call"] = partial(record, layer, layer.call)
        yield calls
    finally:
        for layer, own in layers.items():
            vars(layer).pop("call", None)
            vars(layer).update({"call": own} if own else {})


def last_dense(calls: list[Call], classes: int) -> Call | None:
    """The call of the classifier, if that is a dense layer with a unit for each class."""
    dense = [call for call in calls if isinstance(call.layer, keras.layers.Dense) and len(call.output.shape) == 2]
    return dense[-1] if dense and dense[-1].layer.units in (classes, 1) else None


def gradients(function: Callable[[Any], Any], at: Any) -> Any:
    """Of a scalar function, with the structure of `at`. They are zero where it doesn't depend on that."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(function)(at)
    import tensorflow as tf

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value = function(at)
    return tape.gradient(value, at, unconnected_gradients="zero")
