"""What follows the last stage. Heads are float32 in every precision, so that probabilities are exact."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_resnet.config.model import ModelRecord
from keras_resnet.models.blocks import LAYOUT, Tensor
from keras_resnet.runtime.private import producer_of

FEATURES, LOGITS, PREDICTIONS = "features", "logits", "predictions"

# From each stage's feature map to the model's output.
Head = Callable[[list[Tensor]], Tensor]


def pooling_head(kind: str = "avg", stages: int = 1) -> Head:
    """The pooled maps of the last `stages`, side by side."""
    pool = layers.GlobalAveragePooling2D if kind == "avg" else layers.GlobalMaxPooling2D

    def head(maps: list[Tensor]) -> Tensor:
        if stages == 1:
            return pool(name=FEATURES, dtype="float32", **LAYOUT)(maps[-1])
        pooled = [pool(name=f"{FEATURES}{n}", dtype="float32", **LAYOUT)(x) for n, x in enumerate(maps[-stages:], 1)]
        return layers.Concatenate(name=FEATURES, dtype="float32")(pooled)

    return head


def dense_head(record: ModelRecord, classes: int, activation: Any) -> Head:
    def head(maps: list[Tensor]) -> Tensor:
        x = pooling_head("avg", record.head_stages)(maps)
        if record.architecture.dropout:
            x = layers.Dropout(record.architecture.dropout, name="dropout", dtype="float32")(x)
        x = layers.Dense(classes, name=LOGITS, dtype="float32")(x)
        return layers.Activation(activation or "linear", name=PREDICTIONS, dtype="float32")(x)

    return head


def pooled_maps(model: keras.Model) -> list[Tensor]:
    """The feature maps that a dense head reads, in the order of its features."""
    features = model.get_layer(FEATURES)
    return (
        [producer_of(x)[1][0] for x in features.input] if isinstance(features, layers.Concatenate) else [features.input]
    )
