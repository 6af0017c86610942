"""What follows the last stage. Heads are float32 in every precision, so that probabilities are exact."""

from collections.abc import Callable
from typing import Any

from keras import layers

from keras_resnet.models.blocks import LAYOUT, Tensor

FEATURES, LOGITS, PREDICTIONS = "features", "logits", "predictions"

# From the last feature map to the model's output.
Head = Callable[[Tensor], Tensor]


def pooling_head(kind: str = "avg") -> Head:
    pool = layers.GlobalAveragePooling2D if kind == "avg" else layers.GlobalMaxPooling2D
    return lambda x: pool(name=FEATURES, dtype="float32", **LAYOUT)(x)


def dense_head(classes: int, activation: Any, dropout: float = 0) -> Head:
    def head(x: Tensor) -> Tensor:
        x = pooling_head()(x)
        if dropout:
            x = layers.Dropout(dropout, name="dropout", dtype="float32")(x)
        x = layers.Dense(classes, name=LOGITS, dtype="float32")(x)
        return layers.Activation(activation or "linear", name=PREDICTIONS, dtype="float32")(x)

    return head
