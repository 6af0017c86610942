"""Turn the output of a user's model into probabilities. Its graph and its loss say which activation that takes."""

from functools import partial
from typing import Any, Literal

import keras
import numpy as np

from keras_resnet.errors import UserError
from keras_resnet.models.introspection import classifier_record, ends_in_own_classifier, output_paths
from keras_resnet.models.losses import MaskedBinaryCrossentropy
from keras_resnet.runtime.private import loss_arguments, producer_of
from keras_resnet.tasks import ImageLabels, require, task_of

Activation = Literal["softmax", "sigmoid", "none"]
# What a loss takes the output for. "softmax" and "sigmoid" are logits to which it applies that activation.
LossInput = Literal["softmax", "sigmoid", "probabilities", "unknown"]
# The least and the greatest value of an output.
Bounds = tuple[float, float]

ROUNDING = 1e-4
UNBOUNDED, UNKNOWN = (-np.inf, np.inf), (np.nan, np.nan)
ONE_UNIT_SOFTMAX = "The model ends in a softmax over one unit, which is always 1. End it in a sigmoid."
CROSS_ENTROPIES: dict[Any, LossInput] = {
    keras.losses.binary_crossentropy: "sigmoid",
    keras.losses.binary_focal_crossentropy: "sigmoid",
    keras.losses.categorical_crossentropy: "softmax",
    keras.losses.categorical_focal_crossentropy: "softmax",
    keras.losses.sparse_categorical_crossentropy: "softmax",
}
# Layers and `keras.ops` operations that move, pick or average their inputs' values.
KEEP_BOUNDS = {
    *("Activation", "Average", "Cast", "Concatenate", "Dropout", "Identity", "Maximum", "Mean", "Minimum", "Stack"),
    *("ExpandDims", "Flatten", "GlobalAveragePooling2D", "GlobalMaxPooling2D", "Reshape", "Squeeze"),
}
# The same for the ops of a traced graph.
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


def check_no_activation(asked: Activation | None) -> None:
    if asked not in (None, "none"):
        raise UserError(f"The model's output needs no activation: it is final already. Leave out activation={asked!r}.")


def choose_activation(
    model: keras.Model, asked: Activation | None, loss: LossInput | None, shape: tuple[int, ...], samples: np.ndarray
) -> tuple[Activation, str | None]:
    """The activation, and a note on why. `samples` are the model's rows for a few images of this shape."""
    (low, high), units = _output_bounds(model, shape), samples.shape[1]
    linear, from_logits = (low, high) == UNBOUNDED, loss in ("softmax", "sigmoid")
    # A softmax that is written out by hand shows only in its values.
    if _within_unit(low, high) or (_sum_to_one(samples) and not (linear and from_logits)):
        check_no_activation(asked)
        warning = "The loss has from_logits=True, but the model gives probabilities. They are used as they are."
        return "none", warning if from_logits else None

    activation: Activation
    if asked:
        activation, reason = asked, "`activation` says so"
    elif loss == "softmax" or loss == "sigmoid":
        activation, reason = loss, "the model's loss does"
    elif not linear and _sum_to_one(np.exp(np.minimum(samples, 1))):
        activation, reason = "softmax", "the model gives log-probabilities"
    elif loss == "probabilities" and np.isnan(low) and _within_unit(samples.min(), samples.max()):
        activation, reason = "none", "the model's loss takes its output for probabilities"
    elif loss is None and linear and (record := classifier_record(model)) and record.fitted_layer:
        activation = require(task_of(record), ImageLabels, "An activation").activation
        reason = "fit_head fitted the last layer for one"
    elif loss is None and linear and (units <= 2 or ends_in_own_classifier(model)):
        activation = "sigmoid" if units == 1 else "softmax"
        reason = "the model gives logits and has no loss. Pass `activation` to change that"
    else:
        raise UserError(
            f"The model ends in no softmax or sigmoid, and {WHY_UNCLEAR[loss]}. Say what to apply, "
            "with --activation or to kr.load or kr.export: "
            "activation='softmax' for one class an image, 'sigmoid' for independent labels or a single logit, "
            "or 'none' to take the output as it is."
        )
    if activation == "softmax" and units == 1:
        raise UserError("A softmax over the model's one output is always 1. Pass activation='sigmoid' or 'none'.")
    applied = "no activation" if activation == "none" else f"a {activation}"
    return activation, f"keras-resnet applies {applied} to the model's output, because {reason}."


def with_activation(rows: keras.KerasTensor, activation: Activation) -> keras.KerasTensor:
    """One column for each class. A single unit is the second of two classes."""
    if activation != "none":
        rows = keras.layers.Activation(activation, dtype="float32", name=f"applied_{activation}")(rows)
    return keras.ops.concatenate([1 - rows, rows], 1) if rows.shape[1] == 1 else rows


def loss_input(model: keras.Model) -> LossInput | None:
    """What the loss takes the output for, or None without a loss. An uncompiled wrapper has its inner model's."""
    found: set[LossInput | None] = set()
    for path in output_paths(model):
        losses = next((each.loss for each in path.models if getattr(each, "loss", None)), None)
        found |= {_input_of(loss) for loss in keras.tree.flatten(losses) if loss is not None} or {None}
    return found.pop() if len(found) == 1 else "unknown"


def _input_of(loss: Any) -> LossInput:
    loss = keras.losses.get(loss)
    if isinstance(loss, MaskedBinaryCrossentropy):
        return "sigmoid" if loss.from_logits else "probabilities"
    if isinstance(loss, partial):
        function, options = loss.func, loss.keywords
    else:
        # Keras's loss classes wrap its loss functions.
        function, options = getattr(loss, "fn", loss), loss_arguments(loss)
    if function not in CROSS_ENTROPIES:
        return "unknown"
    return CROSS_ENTROPIES[function] if options.get("from_logits") else "probabilities"


def _output_bounds(model: keras.Model, shape: tuple[int, ...]) -> Bounds:
    """The last layers show them on any backend. A traced graph shows more."""
    found = _common_bounds(getattr(model, "outputs", None))
    if found is not UNKNOWN or keras.backend.backend() != "tensorflow":
        return found
    from keras_resnet.inference.frozen import trace

    return _traced_bounds(trace(model, shape))


def _common_bounds(tensors: list[keras.KerasTensor] | None) -> Bounds:
    found = set(map(_layer_bounds, tensors or ()))
    return found.pop() if len(found) == 1 else UNKNOWN


def _layer_bounds(tensor: keras.KerasTensor) -> Bounds:
    operation, inputs = producer_of(tensor)
    if isinstance(operation, keras.Model):
        return _common_bounds(getattr(operation, "outputs", None))
    # A subclass of the user's may do anything after its activation.
    if not type(operation).__module__.startswith("keras."):
        return UNKNOWN
    kind = type(operation).__name__
    activation = getattr(getattr(operation, "activation", keras.activations.linear), "__name__", None)
    if kind == "Softmax" or activation == "softmax":
        if tensor.shape[-1] == 1:
            raise UserError(ONE_UNIT_SOFTMAX)
        return 0, 1
    if kind == "Sigmoid" or activation in ("sigmoid", "hard_sigmoid"):
        return 0, 1
    if activation != "linear":
        return UNKNOWN
    if kind in ("Conv2D", "Dense"):
        return UNBOUNDED
    return _common_bounds(inputs) if kind in KEEP_BOUNDS else UNKNOWN


def _traced_bounds(tensor: Any) -> Bounds:
    """The least and the greatest value that the graph allows a tensor, by interval arithmetic. NaN if unknown."""
    from keras_resnet.inference.rewriting import known_values

    op = tensor.op
    if op.type == "Softmax" and tensor.shape[-1] == 1:
        raise UserError(ONE_UNIT_SOFTMAX)
    if op.type in FIXED_BOUNDS:
        return FIXED_BOUNDS[op.type]
    if op.type in SAME_BOUNDS:
        return _traced_bounds(op.inputs[0])
    if op.type in ("Const", "ReadVariableOp"):
        values = known_values(tensor.graph)(tensor)
    elif op.type in ("ConcatV2", "Pack"):
        values = [_traced_bounds(each) for each in op.inputs[: op.get_attr("N")]]
    elif op.type == "AddN":
        values = np.sum([_traced_bounds(each) for each in op.inputs], 0)
    elif op.type in ARITHMETIC:
        left, right = map(_traced_bounds, op.inputs)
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
