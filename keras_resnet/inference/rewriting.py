"""Rewrites that make a frozen graph faster. All but bfloat16 are exact."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

HALVING = [1, 2, 2, 1]
INT32, FLOAT32, BFLOAT16 = (each.as_datatype_enum for each in (tf.int32, tf.float32, tf.bfloat16))
# The ops that stay in bfloat16 after a convolution, and which of their inputs are data. Global pooling is not one.
FOLLOWERS = {
    **dict.fromkeys(("AddV2", "BiasAdd", "Identity", "Mul", "Relu"), slice(None)),
    **dict.fromkeys(("AvgPool", "FusedBatchNormV3", "MaxPool", "Pad"), slice(1)),
    "ConcatV2": slice(-1),
}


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


def _hold(node: Any, value: np.ndarray, weights: dict[str, np.ndarray]) -> None:
    """Make a node the constant with this value. A kernel's content goes to `weights`."""
    node.op, node.input[:] = "Const", []
    node.attr.clear()
    tensor = node.attr["value"].tensor
    if value.dtype == np.float32 and value.ndim > 1:
        weights[node.name], tensor.dtype = value, FLOAT32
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
                _hold(self.nodes[op.name], self.value(op.outputs[0]), self.weights)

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
            bias = self._constant(f"{norm.name}/bias", beta - mean * factor)
            node.op, node.input[:] = "BiasAdd", [node.input[0], bias]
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
        if offset is None or np.shape(scale)[-1:] != (channels,) or np.size(scale) != channels or not scale.all():
            return np.ones(channels)
        shift = self._constant(f"{add.name}/offset", (offset / scale).ravel())
        self.nodes[add.name].input[:] = [self.nodes[multiply.name].input[0], shift]
        return scale.ravel().astype(np.float64)

    def skip_unread_pixels(self, op: Any) -> None:
        """In v1 a stage's last bottleneck is read at every second pixel only, so it need compute no others."""
        readers = op.outputs[0].consumers() if op.type in ("Relu", "Identity") else []
        if readers and all(_is_conv(reader, size=1, stride=2) and reader.inputs[0].op is op for reader in readers):
            for reader in readers:
                self.nodes[reader.name].attr["strides"].list.i[:] = [1, 1, 1, 1]
            self._halve(op)

    def _halve(self, op: Any) -> None:
        """Make an op give only every second pixel."""
        node = self.nodes[op.name]
        if _is_conv(op, size=3, stride=1):
            # At stride 2, "SAME" would shift the pixels of an even-sized map.
            margins = self._constant(f"{op.name}/margins", np.array([[0, 0], [1, 1], [1, 1], [0, 0]]), tf.int32)
            node.input[0] = self._add(f"{op.name}/pad", "Pad", [node.input[0], margins], Tpaddings={"type": INT32})
            node.attr["strides"].list.i[:], node.attr["padding"].s = HALVING, b"VALID"
            return
        for index, tensor in enumerate(op.inputs[: 2 if op.type == "AddV2" else 1]):
            source = tensor.op
            if _only_reader(source) is op and (_is_pointwise(source) or _is_conv(source, size=3, stride=1)):
                self._halve(source)
            else:
                pool = {"ksize": {"list": {"i": [1] * 4}}, "strides": {"list": {"i": HALVING}}}
                name = f"{op.name}/halved{index}"
                node.input[index] = self._add(name, "MaxPool", [node.input[index]], padding={"s": b"VALID"}, **pool)

    def _constant(self, name: str, value: np.ndarray, dtype: Any = tf.float32) -> str:
        name = self._add(name, "Const", [])
        _hold(self.nodes[name], value.astype(dtype.as_numpy_dtype, copy=False), self.weights)
        return name

    def _add(self, name: str, op: str, inputs: list[str], **attributes: Any) -> str:
        attributes |= {"T": {"type": FLOAT32}} if inputs else {}
        values = {key: tf.compat.v1.AttrValue(**value) for key, value in attributes.items()}
        node = self.definition.node.add(name=f"{name}_folded", op=op, input=inputs, attr=values)
        self.nodes[node.name] = node
        return node.name


def _only_reader(op: Any) -> Any:
    readers = op.outputs[0].consumers()
    return readers[0] if len(readers) == 1 else None


def _is_conv(op: Any, *, size: int, stride: int) -> bool:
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
    return fixed_norm or op.type in ("Relu", "Identity") or _is_conv(op, size=1, stride=1)


def lower_to_bfloat16(graph: Any, weights: dict[str, np.ndarray], outputs: Collection[str]) -> None:
    """Change a GraphDef's convolutions and what follows them, and add their kernels in bfloat16 to `weights`."""
    nodes = {node.name: node for node in graph.node}
    lowered: set[str] = set()

    def converted(tensor: str, dtype: int) -> str:
        name, source = f"{tensor.replace(':', '_')}_as_{tf.as_dtype(dtype).name}", nodes.get(tensor)
        if name in nodes:
            return name
        node = nodes[name] = graph.node.add(name=name)
        if source is None or source.op != "Const":
            node.op, node.input[:] = "Cast", [tensor]
            node.attr["SrcT"].type, node.attr["DstT"].type = FLOAT32 if dtype == BFLOAT16 else BFLOAT16, dtype
            return name
        node.op, node.attr["dtype"].type, value = "Const", dtype, node.attr["value"].tensor
        if tensor in weights:
            weights[name] = weights[tensor].astype(tf.bfloat16.as_numpy_dtype)
            value.CopyFrom(source.attr["value"].tensor)
            value.dtype = dtype
        else:
            value.CopyFrom(tf.make_tensor_proto(tf.make_ndarray(source.attr["value"].tensor), tf.bfloat16))
        return name

    for node in list(graph.node):
        data = range(len(node.input))[slice(None) if node.op == "Conv2D" else FOLLOWERS.get(node.op, slice(0))]
        follows = any(node.input[index] in lowered for index in data)
        if (node.op == "Conv2D" or follows) and node.attr["T"].type == FLOAT32 and node.name not in outputs:
            node.attr["T"].type = BFLOAT16
            lowered.add(node.name)
        for index, tensor in enumerate(node.input):
            wanted = node.name in lowered and index in data
            if wanted != (tensor in lowered):
                node.input[index] = converted(tensor, BFLOAT16 if wanted else FLOAT32)
