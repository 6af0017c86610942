"""ONNX and LiteRT files, in float32 or calibrated int8."""

import contextlib
import io
import itertools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from keras_resnet.inference.frozen import INPUT, OUTPUTS, Frozen
from keras_resnet.inference.runtimes import import_extra

QUANTIZED = ["Conv", "Add", "Relu", "MaxPool", "Pad"]
WEIGHTED = ("Conv", "Gemm", "MatMul")


def write_onnx(frozen: Frozen, output: str, path: Path, calibration: np.ndarray | None) -> None:
    convert = import_extra("tf2onnx.convert", "onnx")
    renames = {f"{INPUT}:0": INPUT, f"{OUTPUTS[0]}:0": output}
    with _quiet(), tempfile.TemporaryDirectory() as scratch:
        plain = path if calibration is None else Path(scratch) / "float32.onnx"
        convert.from_graph_def(
            frozen.graph,
            input_names=[f"{INPUT}:0"],
            output_names=[f"{OUTPUTS[0]}:0"],
            tensors_to_rename=renames,
            opset=17,
            output_path=str(plain),
        )
        if calibration is not None:
            _quantize_onnx(plain, path, calibration)


def _quantize_onnx(plain: Path, path: Path, calibration: np.ndarray) -> None:
    quantization = import_extra("onnxruntime.quantization", "onnx")
    batches = ({INPUT: image[None].astype(np.float32)} for image in calibration)
    quantization.quantize_static(
        plain,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        op_types_to_quantize=QUANTIZED,
        # The head costs nothing, and 8 bits would blur close scores.
        nodes_to_exclude=_head_nodes(plain),
        per_channel=True,
        # Without VNNI, x86 sums pairs of products in 16 bits, which full-range weights overflow.
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def _head_nodes(path: Path) -> list[str]:
    """What follows the last convolution and its block, and each branch from its last layer with weights on."""
    nodes = list(import_extra("onnx", "onnx").load(path).graph.node)
    body = max((index for index, node in enumerate(nodes) if node.op_type == "Conv"), default=0)
    head = itertools.dropwhile(lambda node: node.op_type in QUANTIZED, nodes[body:])
    # The nodes are in topological order, so one pass from the end finds all that such a layer reads.
    read = set[str]()
    for node in reversed(nodes):
        if node.op_type in WEIGHTED or read.intersection(node.output):
            read.update(node.input)
    return sorted({node.name for node in head} | {node.name for node in nodes if read.isdisjoint(node.output)})


def write_litert(frozen: Frozen, output: str, path: Path, calibration: np.ndarray | None) -> None:
    import_extra("ai_edge_litert", "litert")
    network = frozen.function(batch=1, outputs=1)
    serve = tf.function(lambda images: {output: network(images)[0]}, autograph=False)
    concrete = serve.get_concrete_function(tf.TensorSpec(network.inputs[0].shape, name=INPUT))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([image[None].astype(np.float32)] for image in calibration)
    with _quiet():
        path.write_bytes(converter.convert())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converters print advice for their own developers, and would give the root logger a handler for good."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        root.removeHandler(handler)


WRITERS = {"onnx": write_onnx, "litert": write_litert}
