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

INPUT, PROBABILITIES, FEATURES = "images", "probabilities", "features"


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
    editor = _Editor(graph)
    for op in graph.get_operations():
        if op.type == "Conv2D":
            editor.fold_into(op)
    features = _classifier_input(graph.get_tensor_by_name(f"{PROBABILITIES}:0")).name
    return Frozen(editor.pruned([PROBABILITIES, features.split(":")[0]]), features)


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


class _Editor:
    """Reads the structure from a graph, and rewrites its GraphDef."""

    def __init__(self, graph: Any) -> None:
        self.definition = graph.as_graph_def()
        self.nodes = {node.name: node for node in self.definition.node}
        for node in self.nodes.values():
            # These only ordered the reads of variables.
            node.input[:] = [name for name in node.input if not name.startswith("^")]
            node.ClearField("experimental_debug_info")

    def fold_into(self, conv: Any) -> None:
        original = tf.get_static_value(conv.inputs[1])
        if original is None or conv.get_attr("data_format") != b"NHWC":
            return
        kernel = original.astype(np.float64) * self._take_input_scale(conv, original.shape[2])[:, None]
        norm = _only_reader(conv)
        if norm is not None and norm.type == "FusedBatchNormV3" and not norm.get_attr("is_training"):
            gamma, beta, mean, variance = (tf.get_static_value(each).astype(np.float64) for each in norm.inputs[1:])
            factor = gamma / np.sqrt(variance + norm.get_attr("epsilon"))
            kernel *= factor
            node = self.nodes[norm.name]
            node.op, node.input[:] = (
                "BiasAdd",
                [node.input[0], self._constant(f"{norm.name}/bias", beta - mean * factor)],
            )
            for attribute in set(node.attr) - {"T", "data_format"}:
                del node.attr[attribute]
        self.nodes[conv.name].input[1] = self._constant(f"{conv.name}/kernel", kernel)

    def _take_input_scale(self, conv: Any, channels: int) -> np.ndarray:
        """Turn x * scale + offset into x + offset / scale. The offset can't move: zero padding follows it."""
        reader, add = conv, conv.inputs[0].op
        while add.type in ("Pad", "Identity") and _only_reader(add) is reader:
            reader, add = add, add.inputs[0].op
        if add.type != "AddV2" or _only_reader(add) is not reader or add.inputs[0].op.type != "Mul":
            return np.ones(channels)
        multiply = add.inputs[0].op
        scale, offset = tf.get_static_value(multiply.inputs[1]), tf.get_static_value(add.inputs[1])
        if (
            scale is None
            or offset is None
            or not np.shape(scale)[-1:] == (np.size(scale),) == (channels,)
            or not scale.all()
        ):
            return np.ones(channels)
        self.nodes[add.name].input[:] = [
            self.nodes[multiply.name].input[0],
            self._constant(f"{add.name}/offset", (offset / scale).ravel()),
        ]
        return scale.ravel().astype(np.float64)

    def _constant(self, name: str, value: np.ndarray) -> str:
        node = self.definition.node.add(name=f"{name}_folded", op="Const")
        node.attr["dtype"].type = tf.float32.as_datatype_enum
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.astype(np.float32)))
        self.nodes[node.name] = node
        return node.name

    def pruned(self, outputs: list[str]) -> Any:
        needed, waiting = set(), [INPUT, *outputs]
        while waiting:
            if (name := waiting.pop().split(":")[0]) not in needed:
                needed.add(name)
                waiting += self.nodes[name].input
        nodes = [node for name, node in self.nodes.items() if name in needed]
        return tf.compat.v1.GraphDef(node=nodes, library=self.definition.library, versions=self.definition.versions)


def _only_reader(op: Any) -> Any:
    readers = op.outputs[0].consumers()
    return readers[0] if len(readers) == 1 else None
