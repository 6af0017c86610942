"""Decide which activation turns a model's output into probabilities, from its graph and its loss."""

from typing import Any, Literal, get_args

import keras
import numpy as np

from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.inference.losses import LossInput
from keras_resnet.models.record import classifier_record, ends_in_own_classifier
from keras_resnet.runtime.private import producer_of
from keras_resnet.tasks import ImageLabels, require, task_of

Activation = Literal["softmax", "sigmoid", "none"]
# The least and the greatest value of an output.
Bounds = tuple[float, float]

ROUNDING = 1e-4
UNBOUNDED, UNKNOWN = (-np.inf, np.inf), (np.nan, np.nan)
ONE_UNIT_SOFTMAX = "The model ends in a softmax over one unit, which is always 1. End it in a sigmoid."
# Layers and `keras.ops` operations that move, pick or average their inputs' values.
KEEP_BOUNDS = {
    *("Activation", "Average", "Cast", "Concatenate", "Dropout", "Identity", "Maximum", "Mean", "Minimum", "Stack"),
    *("ExpandDims", "Flatten", "GlobalAveragePooling2D", "GlobalMaxPooling2D", "Reshape", "Squeeze"),
}
WHY_UNCLEAR = {
    None: "it has no compiled loss that says how to read its output",
    "unknown": "its loss is none of Keras's cross-entropies",
    "probabilities": "its loss takes the output for probabilities (from_logits=False)",
}


def check_activation(activation: str | None) -> None:
    if activation not in (None, *get_args(Activation)):
        raise UserError(f"The activation must be one of {', '.join(get_args(Activation))}, not {activation!r}.")


def check_no_activation(asked: Activation | None) -> None:
    if asked not in (None, "none"):
        raise UserError(f"The model gives probabilities already. Leave out activation={asked!r}.")


def choose_activation(
    model: keras.Model,
    asked: Activation | None,
    loss: LossInput | None,
    bounds: Bounds,
    samples: np.ndarray,
    subject: str,
) -> Activation:
    """`bounds` are those of the model's output, and `samples` are its rows for a few images."""
    (low, high), units = bounds, samples.shape[1]
    linear, from_logits = (low, high) == UNBOUNDED, loss in ("softmax", "sigmoid")
    # A softmax that is written out by hand shows only in its values.
    probabilities = _within_unit(low, high) or (_sum_to_one(samples) and not (linear and from_logits))

    if probabilities:
        check_no_activation(asked)
        if from_logits:
            note("The loss has from_logits=True, but the model gives probabilities. They are used as they are.")
        return "none"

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
        activation, reason = (
            require(task_of(record), ImageLabels, "An activation").activation,
            "fit_head fitted the last layer for one",
        )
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
    note(f"{subject} applies {'no activation' if activation == 'none' else f'a {activation}'}, because {reason}.")
    return activation


def layer_bounds(model: keras.Model) -> Bounds:
    """What the last layers show of the output's range, on any backend. A traced graph shows more."""
    return _common_bounds(getattr(model, "outputs", None) or [])


def _common_bounds(tensors: list[keras.KerasTensor]) -> Bounds:
    found = set(map(_tensor_bounds, tensors))
    return found.pop() if len(found) == 1 else UNKNOWN


def _tensor_bounds(tensor: keras.KerasTensor) -> Bounds:
    operation, inputs = producer_of(tensor)
    if isinstance(operation, keras.Model):
        return layer_bounds(operation)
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


def output_rows(outputs: Any, count: int) -> np.ndarray:
    """A model's output for `count` images, with a row for each."""
    outputs = keras.tree.flatten(outputs)
    if len(outputs) != 1:
        raise UserError(f"A classifier has one output, and this model has {len(outputs)}.")
    output = np.asarray(outputs[0], np.float64)
    if output.shape[:1] != (count,) or sum(size > 1 for size in output.shape[1:]) > 1:
        raise UserError(
            f"For {count} images the model gives shape {output.shape}, not one score per class. "
            "Give it with its classifier."
        )
    return output.reshape(count, -1)


def _within_unit(low: float, high: float) -> bool:
    return low >= -ROUNDING and high <= 1 + ROUNDING


def _sum_to_one(rows: np.ndarray) -> bool:
    return rows.shape[1] > 1 and rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=ROUNDING)
