"""What follows the last stage. Heads are float32 in every precision, so that probabilities are exact."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_resnet.config.model import ModelRecord
from keras_resnet.models.blocks import LAYOUT, Tensor
from keras_resnet.models.layers import SignedSqrt
from keras_resnet.models.names import FEATURES, LOGITS, POOLED, PREDICTIONS
from keras_resnet.runtime.private import producer_of

# From each stage's feature map to the model's output.
Head = Callable[[list[Tensor]], Tensor]


def pooling_head(kind: str = "avg", stages: int = 1, name: str = FEATURES) -> Head:
    """The pooled maps of the last `stages`, side by side."""
    pool = layers.GlobalAveragePooling2D if kind == "avg" else layers.GlobalMaxPooling2D

    def head(maps: list[Tensor]) -> Tensor:
        if stages == 1:
            return pool(name=name, dtype="float32", **LAYOUT)(maps[-1])
        pooled = [pool(name=f"{name}{n}", dtype="float32", **LAYOUT)(x) for n, x in enumerate(maps[-stages:], 1)]
        return layers.Concatenate(name=name, dtype="float32")(pooled)

    return head


def dense_head(record: ModelRecord, classes: int, activation: Any) -> Head:
    """`activation` is Keras's name or function, or a float32 layer that is named `PREDICTIONS`."""

    def head(maps: list[Tensor]) -> Tensor:
        x = pooling_head("avg", record.head_stages, POOLED if record.head_sqrt else FEATURES)(maps)
        if record.head_sqrt:
            x = SignedSqrt(name=FEATURES, dtype="float32")(x)
        if record.architecture.dropout:
            x = layers.Dropout(record.architecture.dropout, name="dropout", dtype="float32")(x)
        x = layers.Dense(classes, name=LOGITS, dtype="float32")(x)
        if isinstance(activation, keras.Layer) and activation.name == PREDICTIONS:
            return activation(x)
        return layers.Activation(activation or "linear", name=PREDICTIONS, dtype="float32")(x)

    return head


def pooled_maps(model: keras.Model) -> list[Tensor]:
    """The feature maps that a dense head reads, in the order of its features."""
    features = model.get_layer(FEATURES)
    features = model.get_layer(POOLED) if isinstance(features, SignedSqrt) else features
    return (
        [producer_of(x)[1][0] for x in features.input] if isinstance(features, layers.Concatenate) else [features.input]
    )
