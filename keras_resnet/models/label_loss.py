"""The loss for several labels an image, some of which may be unsure."""

from typing import Any

import keras
from keras import ops

from keras_resnet.models.layers import register


@register
class MaskedBinaryCrossentropy(keras.losses.Loss):
    """Keras's binary cross-entropy, except that a target of -1, for "unsure", adds no loss and no gradient."""

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0,
        name: str = "masked_binary_crossentropy",
        **options: Any,
    ) -> None:
        super().__init__(name=name, **{"dtype": "float32", **options})
        self.from_logits, self.label_smoothing = from_logits, label_smoothing

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits, "label_smoothing": self.label_smoothing}

    def call(self, y_true: Any, y_pred: Any) -> Any:
        smoothed = ops.maximum(y_true, 0) * (1 - self.label_smoothing) + self.label_smoothing / 2
        losses = ops.binary_crossentropy(smoothed, y_pred, from_logits=self.from_logits)
        return ops.mean(ops.where(y_true < 0, 0.0, losses), -1)


@register
def sure_accuracy(y_true: Any, y_pred: Any) -> Any:
    """Binary accuracy over the labels that are not unsure."""
    sure = ops.cast(y_true >= 0, "float32")
    right = ops.cast(ops.equal(y_true > 0.5, y_pred > 0.5), "float32")
    return ops.sum(right * sure, -1) / ops.maximum(ops.sum(sure, -1), 1)
