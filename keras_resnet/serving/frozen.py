"""A Keras model as a float32 graph of constants, with batch norm and scaling folded into its convolutions."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.models.layers import tracing_for_constants
from keras_resnet.serving.rewriting import Editor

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
    policies = [(layer, layer.dtype_policy) for layer in model._flatten_layers() if layer.compute_dtype != "float32"]
    try:
        for layer, _ in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy


def as_probabilities(model: keras.Model, shape: tuple[int, ...]) -> Any:
    """The model as a function that gives a score from 0 to 1 for each class, whatever its last activation."""
    last = model
    while isinstance(last, keras.Model):
        last = last.layers[-1]
    activation = getattr(getattr(last, "activation", None), "__name__", type(last).__name__).lower()
    if len(getattr(model, "outputs", None) or [None]) != 1:
        raise UserError("Only a model with one output can be exported.")

    def call(images: Any) -> Any:
        return keras.tree.flatten(model(images, training=False))[0]

    output = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([None, *shape])).outputs[0]
    if output.shape.rank != 2:
        raise UserError(
            f"The model gives shape {output.shape}, not one score per class. Export it with its classifier."
        )
    squashed = activation in ("softmax", "sigmoid")
    if not squashed:
        sample = np.asarray(call(tf.fill([1, *shape], 128.0)))
        squashed = output.shape[1] > 1 and sample.min() >= 0 and abs(sample.sum() - 1) < 1e-4
    if not squashed:
        note("The model gives logits, so the export turns them into probabilities.")

    def probabilities(images: Any) -> Any:
        scores = call(images)
        if output.shape[1] > 1:
            return scores if squashed else tf.nn.softmax(scores)
        positive = scores if squashed else tf.sigmoid(scores)
        return tf.concat([1 - positive, positive], 1)

    return probabilities


def freeze(probabilities: Any, shape: tuple[int, ...]) -> Frozen:
    traced = tf.function(lambda images: tf.identity(probabilities(images), PROBABILITIES), autograph=False)
    with tracing_for_constants():
        concrete = traced.get_concrete_function(tf.TensorSpec([None, *shape], name=INPUT))
    graph = convert_variables_to_constants_v2(concrete, lower_control_flow=False).graph
    editor = Editor(graph)
    for op in graph.get_operations():
        if op.type == "Conv2D":
            editor.fold_into(op)
    for op in graph.get_operations():
        editor.skip_unread_pixels(op)
    features = _classifier_input(graph.get_tensor_by_name(f"{PROBABILITIES}:0")).name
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
