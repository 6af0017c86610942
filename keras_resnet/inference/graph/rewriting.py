"""Exact rewrites that make a frozen graph faster."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

HALVING = [1, 2, 2, 1]
INT32 = tf.int32.as_datatype_enum


def known_values(graph: Any) -> Callable[[Any], Any]:
    """A function that gives the array in a constant or a variable of the graph, and None for any other tensor."""
    handles = {inner.name: outer for outer, inner in graph.captures}

    def value(tensor: Any) -> Any:
        while tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        if tensor.op.type != "ReadVariableOp":
            return tf.get_static_value(tensor)
        return np.asarray(tf.raw_ops.ReadVariableOp(resource=handles[tensor.op.inputs[0].name], dtype=tensor.dtype))

    return value


def hold(node: Any, value: np.ndarray, weights: dict[str, np.ndarray]) -> None:
    """Make a node the constant with this value. A kernel's content goes to `weights`."""
    node.op, node.input[:] = "Const", []
    node.attr.clear()
    tensor = node.attr["value"].tensor
    if value.dtype == np.float32 and value.ndim > 1:
        weights[node.name], tensor.dtype = value, tf.float32.as_datatype_enum
        tensor.tensor_shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
    else:
        tensor.CopyFrom(tf.make_tensor_proto(value))
    node.attr["dtype"].type = tensor.dtype


class Editor:
    """Reads the structure from a graph, and rewrites its GraphDef."""

    def __init__(self, graph: Any) -> None:
        self.definition = graph.as_graph_def()
        self.nodes = {node.name: node for node in self.definition.node}
        for node in self.nodes.values():
            # These only ordered the reads of variables.
            node.input[:] = [name for name in node.input if not name.startswith("^")]
            node.ClearField("experimental_debug_info")
        self.value, self.weights = known_values(graph), dict[str, np.ndarray]()
        for op in graph.get_operations():
            if op.type == "ReadVariableOp":
                hold(self.nodes[op.name], self.value(op.outputs[0]), self.weights)

    def fold_into(self, conv: Any) -> None:
        original = self.value(conv.inputs[1])
        if original is None or conv.get_attr("data_format") != b"NHWC":
            return
        kernel = original * self._take_input_scale(conv, original.shape[2]).astype(np.float32)[:, None]
        norm = _only_reader(conv)
        if norm is not None and norm.type == "FusedBatchNormV3" and not norm.get_attr("is_training"):
            gamma, beta, mean, variance = (self.value(each).astype(np.float64) for each in norm.inputs[1:])
            factor = gamma / np.sqrt(variance + norm.get_attr("epsilon"))
            kernel *= factor.astype(np.float32)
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
        scale, offset = self.value(multiply.inputs[1]), self.value(add.inputs[1])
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

    def skip_unread_pixels(self, op: Any) -> None:
        """In v1 a stage's last bottleneck is read at every second pixel only, so it need compute no others."""
        readers = op.outputs[0].consumers() if op.type in ("Relu", "Identity") else []
        if readers and all(is_conv(reader, size=1, stride=2) and reader.inputs[0].op is op for reader in readers):
            for reader in readers:
                self.nodes[reader.name].attr["strides"].list.i[:] = [1, 1, 1, 1]
            self._halve(op)

    def _halve(self, op: Any) -> None:
        """Make an op give only every second pixel."""
        node = self.nodes[op.name]
        if is_conv(op, size=3, stride=1):
            # At stride 2, "SAME" would shift the pixels of an even-sized map.
            margins = self._constant(f"{op.name}/margins", np.array([[0, 0], [1, 1], [1, 1], [0, 0]]), tf.int32)
            node.input[0] = self._add(f"{op.name}/pad", "Pad", [node.input[0], margins], Tpaddings={"type": INT32})
            node.attr["strides"].list.i[:], node.attr["padding"].s = HALVING, b"VALID"
            return
        for index, tensor in enumerate(op.inputs[: 2 if op.type == "AddV2" else 1]):
            source = tensor.op
            if _only_reader(source) is op and (_is_pointwise(source) or is_conv(source, size=3, stride=1)):
                self._halve(source)
            else:
                window = {
                    "ksize": {"list": {"i": [1] * 4}},
                    "strides": {"list": {"i": HALVING}},
                    "padding": {"s": b"VALID"},
                }
                node.input[index] = self._add(f"{op.name}/halved{index}", "MaxPool", [node.input[index]], **window)

    def _constant(self, name: str, value: np.ndarray, dtype: Any = tf.float32) -> str:
        name = self._add(name, "Const", [])
        hold(self.nodes[name], value.astype(dtype.as_numpy_dtype, copy=False), self.weights)
        return name

    def _add(self, name: str, op: str, inputs: list[str], **attributes: Any) -> str:
        attributes |= {"T": {"type": tf.float32.as_datatype_enum}} if inputs else {}
        values = {key: tf.compat.v1.AttrValue(**value) for key, value in attributes.items()}
        node = self.definition.node.add(name=f"{name}_folded", op=op, input=inputs, attr=values)
        self.nodes[node.name] = node
        return node.name


def _only_reader(op: Any) -> Any:
    readers = op.outputs[0].consumers()
    return readers[0] if len(readers) == 1 else None


def is_conv(op: Any, *, size: int, stride: int) -> bool:
    return (
        op.type == "Conv2D"
        and op.inputs[1].shape[:2] == (size, size)
        and (op.get_attr("strides"), op.get_attr("dilations")) == ([1, stride, stride, 1], [1, 1, 1, 1])
        and op.get_attr("padding") in ((b"SAME", b"VALID") if size == 1 else (b"SAME",))
        and op.get_attr("data_format") == b"NHWC"
    )


def _is_pointwise(op: Any) -> bool:
    """Whether each output pixel depends on that pixel of the inputs alone."""
    if op.type == "AddV2":
        return op.inputs[0].shape[1:].is_fully_defined() and op.inputs[0].shape[1:] == op.inputs[1].shape[1:]
    fixed_norm = op.type == "FusedBatchNormV3" and not op.get_attr("is_training")
    return fixed_norm or op.type in ("Relu", "Identity") or is_conv(op, size=1, stride=1)
