"""Decide which activation turns a model's output into probabilities, from its traced graph and its loss."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.inference.graph.rewriting import known_values
from keras_resnet.models.record import ends_in_own_classifier
from keras_resnet.serving.request import Activation, ExportRequest

ROUNDING = 1e-4
UNBOUNDED, UNKNOWN = (-np.inf, np.inf), (np.nan, np.nan)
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
WHY_UNCLEAR = {
    None: "it has no compiled loss that says how to read its output",
    "unknown": "its loss is none of Keras's cross-entropies",
    "probabilities": "its loss takes the output for probabilities (from_logits=False)",
}


def choose_activation(request: ExportRequest, output: Any, samples: np.ndarray) -> Activation:
    """`output` is the model's output in a traced graph, and `samples` are its rows for a few images."""
    low, high = bounds(output)
    loss, units = request.loss_input, samples.shape[1]
    linear, from_logits = (low, high) == UNBOUNDED, loss in ("softmax", "sigmoid")
    # A softmax that is written out by hand shows only in its values.
    probabilities = _within_unit(low, high) or (_sum_to_one(samples) and not (linear and from_logits))

    if probabilities:
        if request.activation not in (None, "none"):
            raise UserError(f"The model gives probabilities already. Leave out activation={request.activation!r}.")
        if from_logits:
            note("The loss has from_logits=True, but the model gives probabilities. They are exported as they are.")
        return "none"

    activation: Activation
    if request.activation:
        activation, reason = request.activation, "`activation` says so"
    elif loss == "softmax" or loss == "sigmoid":
        activation, reason = loss, "the model's loss does"
    elif not linear and _sum_to_one(np.exp(np.minimum(samples, 1))):
        activation, reason = "softmax", "the model gives log-probabilities"
    elif loss == "probabilities" and np.isnan(low) and _within_unit(samples.min(), samples.max()):
        activation, reason = "none", "the model's loss takes its output for probabilities"
    elif loss is None and linear and (units <= 2 or ends_in_own_classifier(request.model)):
        activation = "sigmoid" if units == 1 else "softmax"
        reason = "the model gives logits and has no loss. Pass `activation` to change that"
    else:
        raise UserError(
            f"The model ends in no softmax or sigmoid, and {WHY_UNCLEAR[loss]}. Tell kr.export what to apply: "
            "activation='softmax' for one class an image, 'sigmoid' for independent labels or a single logit, "
            "or 'none' to serve the output as it is."
        )
    if activation == "softmax" and units == 1:
        raise UserError("A softmax over the model's one output is always 1. Pass activation='sigmoid' or 'none'.")
    note(f"The export applies {'no activation' if activation == 'none' else f'a {activation}'}, because {reason}.")
    return activation


def with_activation(output: Any, activation: Activation, units: int) -> Any:
    """Add the ops that give one column for each class. A single unit is the second of two classes."""
    with output.graph.as_default():
        rows = output if output.shape.as_list()[1:] == [units] else tf.reshape(output, [-1, units])
        rows = {"softmax": tf.nn.softmax, "sigmoid": tf.sigmoid, "none": tf.identity}[activation](
            tf.cast(rows, tf.float32)
        )
        return rows if units > 1 else tf.concat([1 - rows, rows], 1)


def bounds(tensor: Any) -> tuple[float, float]:
    """The least and the greatest value that the graph allows a tensor, by interval arithmetic. NaN if unknown."""
    op = tensor.op
    if op.type == "Softmax" and tensor.shape[-1] == 1:
        raise UserError("The model ends in a softmax over one unit, which is always 1. End it in a sigmoid.")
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


def _within_unit(low: float, high: float) -> bool:
    return low >= -ROUNDING and high <= 1 + ROUNDING


def _sum_to_one(rows: np.ndarray) -> bool:
    return rows.shape[1] > 1 and rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=ROUNDING)
