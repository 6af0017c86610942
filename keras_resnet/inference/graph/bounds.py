"""The range of a traced tensor, which shows whether a model gives logits or probabilities."""

from typing import Any

import numpy as np

from keras_resnet.errors import UserError
from keras_resnet.inference.activation import ONE_UNIT_SOFTMAX, UNBOUNDED, UNKNOWN
from keras_resnet.inference.graph.rewriting import known_values

FIXED_BOUNDS = {
    **dict.fromkeys(("Sigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys(("BiasAdd", "Conv2D", "FusedBatchNormV3", "MatMul"), UNBOUNDED),
    "Relu6": (0, 6),
    "Tanh": (-1, 1),
}
# These move, pick or average the values of their first input.
SAME_BOUNDS = {
    *("Cast", "CheckNumerics", "EnsureShape", "Identity", "StopGradient"),
    *("ExpandDims", "GatherV2", "Reshape", "ReverseV2", "Slice", "Squeeze", "StridedSlice", "Transpose"),
    *("AvgPool", "Max", "MaxPool", "Mean", "Min"),
}
ARITHMETIC: dict[str, np.ufunc] = {
    "AddV2": np.add,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Sub": np.subtract,
}


def bounds(tensor: Any) -> tuple[float, float]:
    """The least and the greatest value that the graph allows a tensor, by interval arithmetic. NaN if unknown."""
    op = tensor.op
    if op.type == "Softmax" and tensor.shape[-1] == 1:
        raise UserError(ONE_UNIT_SOFTMAX)
    if op.type in FIXED_BOUNDS:
        return FIXED_BOUNDS[op.type]
    if op.type in SAME_BOUNDS:
        return bounds(op.inputs[0])
    if op.type in ("Const", "ReadVariableOp"):
        values = known_values(tensor.graph)(tensor)
    elif op.type in ("ConcatV2", "Pack"):
        values = [bounds(each) for each in op.inputs[: op.get_attr("N")]]
    elif op.type == "AddN":
        values = np.sum([bounds(each) for each in op.inputs], 0)
    elif op.type in ARITHMETIC:
        left, right = map(bounds, op.inputs)
        if op.type == "RealDiv" and not right[0] > 0:
            return UNKNOWN
        with np.errstate(invalid="ignore"):
            values = ARITHMETIC[op.type].outer(left, right)
        # Infinity minus infinity is no number, but the sum of two logits is a logit.
        if op.type in ("AddV2", "Sub") and left == right == UNBOUNDED:
            return UNBOUNDED
    else:
        return UNKNOWN
    return float(np.min(values)), float(np.max(values))
