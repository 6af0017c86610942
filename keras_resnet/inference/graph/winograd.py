"""Wide 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the products. oneDNN lacks it on x86.

It pays in float32 and on whole batches: the kernels grow fourfold, and bfloat16 is too coarse for the transforms.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.inference.graph.frozen import Frozen
from keras_resnet.inference.graph.rewriting import hold, is_conv

# With fewer channels or a smaller map, the transforms cost more than they save.
LEAST_CHANNELS, LEAST_SIDE = 128, 7
# From a tile of 6x6 pixels, from a kernel, and to 4x4 outputs, each flattened.
TILE, KERNEL, OUTPUT = (
    np.kron(each, each).astype(np.float32)
    for each in (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    )
)


def with_winograd(frozen: Frozen) -> Frozen:
    weights, replaced = dict(frozen.weights), {}
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen.skeleton, name="")
        for op in graph.get_operations():
            if is_conv(op, size=3, stride=1) and op.inputs[1].op.name in weights and _pays(op):
                kernel = weights[op.inputs[1].op.name]
                values = (KERNEL @ kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])
                transformed = tf.compat.v1.placeholder(tf.float32, values.shape)
                replaced[op.name] = _convolve(op.inputs[0], transformed).op.name, transformed.op.name, values
    skeleton = graph.as_graph_def()
    nodes = {node.name: node for node in skeleton.node}
    for name, (result, kernel_name, values) in replaced.items():
        hold(nodes[kernel_name], values, weights)
        nodes[name].CopyFrom(
            tf.compat.v1.NodeDef(name=name, op="Identity", input=[result], attr={"T": nodes[name].attr["T"]})
        )
    return replace(frozen, skeleton=skeleton, weights=weights).pruned()


def _pays(conv: Any) -> bool:
    (_, height, width, channels), (_, _, read, made) = (each.shape for each in conv.inputs)
    return channels == read and min(read, made) >= LEAST_CHANNELS and min(height or 0, width or 0) >= LEAST_SIDE


def _convolve(images: Any, kernel: Any) -> Any:
    """The 36 places of a tile come first, so that each transform is one matrix product."""
    (_, height, width, channels), made = images.shape, kernel.shape[-1]
    down, across = -(-height // 4), -(-width // 4)
    padded = tf.pad(images, [[0, 0], [1, 4 * down + 1 - height], [1, 4 * across + 1 - width], [0, 0]])
    count = tf.shape(images)[0]
    image = tf.range(count)[:, None]

    pixels = np.arange(padded.shape[1] * padded.shape[2], dtype=np.int32).reshape(padded.shape[1:3])
    places = np.lib.stride_tricks.sliding_window_view(pixels, (6, 6))[::4, ::4].reshape(-1, 36).T
    tiles = tf.gather(tf.reshape(padded, [-1, channels]), image * pixels.size + places[:, None])
    products = tf.reshape(tf.matmul(TILE, tf.reshape(tiles, [36, -1])), [36, -1, channels]) @ kernel
    outputs = tf.reshape(tf.matmul(OUTPUT, tf.reshape(products, [36, -1])), [-1, made])

    row, column = np.indices((height, width), np.int32).reshape(2, -1)
    place, tile = tf.constant(row % 4 * 4 + column % 4), row // 4 * across + column // 4
    return tf.reshape(tf.gather(outputs, (place * count + image) * (down * across) + tile), [-1, height, width, made])
