"""A Keras model as a float32 graph of constants, with batch norm and scaling folded into its convolutions."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_resnet.models.layers import tracing_for_constants
from keras_resnet.runtime.private import all_layers, with_constant_weights
from keras_resnet.serving.graph.rewriting import Editor

INPUT, PROBABILITIES = "images", "probabilities"


@dataclass(frozen=True)
class Frozen:
    graph: Any
    features: str

    def function(self, batch: int | None = None, outputs: int = 2) -> Any:
        """From float32 images to probabilities and features."""
        (placeholder,) = (node for node in self.graph.node if node.name == INPUT)
        spec = tf.TensorSpec([batch, *(d.size for d in placeholder.attr["shape"].shape.dim[1:])], name=INPUT)
        wanted = [f"{PROBABILITIES}:0", self.features][:outputs]
        return tf.compat.v1.wrap_function(
            lambda images: tf.import_graph_def(self.graph, {INPUT: images}, wanted, name="network"), [spec]
        )


@contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    """Mixed precision keeps its weights in float32, so only the policies have to change."""
    policies = [(layer, layer.dtype_policy) for layer in all_layers(model) if layer.compute_dtype != "float32"]
    try:
        for layer, _ in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy


def freeze(model: Any, shape: tuple[int, ...]) -> Frozen:
    return fold(trace(model, shape))


def trace(model: Any, shape: tuple[int, ...]) -> Any:
    """The model's output, in a graph whose weights are constants and whose function calls are inlined."""
    traced = tf.function(lambda images: keras.tree.flatten(model(images, training=False))[0], autograph=False)
    with tracing_for_constants():
        concrete = traced.get_concrete_function(tf.TensorSpec([None, *shape], name=INPUT))
    (output,) = with_constant_weights(concrete).outputs
    # Closing casts are left out, because the server carries no half precision.
    while output.op.type in ("Cast", "Identity") and output.dtype.is_floating and output.op.inputs[0].dtype.is_floating:
        output = output.op.inputs[0]
    return output


def fold(probabilities: Any) -> Frozen:
    """The graph that leads to a traced tensor, made faster."""
    graph = probabilities.graph
    with graph.as_default():
        tf.identity(probabilities, PROBABILITIES)
    editor = Editor(graph)
    for op in graph.get_operations():
        if op.type == "Conv2D":
            editor.fold_into(op)
    for op in graph.get_operations():
        editor.skip_unread_pixels(op)
    features = _classifier_input(probabilities).name
    return Frozen(editor.pruned([INPUT, PROBABILITIES, features.split(":")[0]]), features)


def _classifier_input(output: Any) -> Any:
    """What the last dense layer reads, or the output itself where there is none."""
    waiting, seen = deque([output.op]), set[str]()
    while waiting:
        op = waiting.popleft()
        if op.type == "MatMul":
            return op.inputs[0]
        fresh = [tensor.op for tensor in op.inputs if tensor.op.name not in seen]
        seen.update(each.name for each in fresh)
        waiting.extend(fresh)
    return output
