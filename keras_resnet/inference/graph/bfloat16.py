"""Compute a frozen graph's convolutions in bfloat16."""

from dataclasses import replace

import tensorflow as tf

from keras_resnet.inference.graph.frozen import Frozen

FLOAT32, BFLOAT16 = tf.float32.as_datatype_enum, tf.bfloat16.as_datatype_enum
# The ops that stay in bfloat16 after a convolution, and which of their inputs are data. Global pooling is not one.
FOLLOWERS = {
    **dict.fromkeys(("AddV2", "BiasAdd", "Identity", "Mul", "Relu"), slice(None)),
    **dict.fromkeys(("AvgPool", "FusedBatchNormV3", "MaxPool", "Pad"), slice(1)),
    "ConcatV2": slice(-1),
}


def in_bfloat16(frozen: Frozen) -> Frozen:
    """The input, the head and the outputs stay float32."""
    graph, weights = tf.compat.v1.GraphDef(), dict(frozen.weights)
    graph.CopyFrom(frozen.skeleton)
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
        if (node.op == "Conv2D" or follows) and node.attr["T"].type == FLOAT32 and node.name not in frozen.outputs:
            node.attr["T"].type = BFLOAT16
            lowered.add(node.name)
        for index, tensor in enumerate(node.input):
            wanted = node.name in lowered and index in data
            if wanted != (tensor in lowered):
                node.input[index] = converted(tensor, BFLOAT16 if wanted else FLOAT32)
    return replace(frozen, skeleton=graph, weights=weights).pruned()
