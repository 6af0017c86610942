"""What a model's compiled loss says of its output."""

from functools import partial
from typing import Any, Literal

import keras

from keras_resnet.models.label_loss import MaskedBinaryCrossentropy
from keras_resnet.models.record import heads
from keras_resnet.runtime.private import loss_arguments

# "softmax" and "sigmoid" are logits to which the loss applies that activation.
LossInput = Literal["softmax", "sigmoid", "probabilities", "unknown"]

CROSS_ENTROPIES: dict[Any, LossInput] = {
    keras.losses.binary_crossentropy: "sigmoid",
    keras.losses.binary_focal_crossentropy: "sigmoid",
    keras.losses.categorical_crossentropy: "softmax",
    keras.losses.categorical_focal_crossentropy: "softmax",
    keras.losses.sparse_categorical_crossentropy: "softmax",
}


def loss_input(model: keras.Model) -> LossInput | None:
    """What the loss takes the output for, or None without a loss. An uncompiled wrapper has its inner model's."""
    found: set[LossInput | None] = set()
    for models, _ in heads(model):
        losses = next((each.loss for each in models if getattr(each, "loss", None)), None)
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
