"""What follows the last stage: a Dense layer on pooled features, or a detector. Outputs are always float32."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_resnet.config.model import ModelRecord
from keras_resnet.models.blocks import LAYOUT, Tensor, conv, norm, norm_relu
from keras_resnet.models.layers import DirectConv2D, SignedSqrt, register
from keras_resnet.models.names import FEATURES, LOGITS, POOLED, PREDICTIONS
from keras_resnet.runtime.private import producer_of

# From each stage's feature map to the model's output.
Head = Callable[[list[Tensor]], Tensor]
# The detector's pyramid.
LEVELS, CHANNELS = 4, 64
# Its output's columns. Corners and the cell's centre are fractions of the input, and a column for each class follows.
CORNERS, CENTRE, CLASSES = slice(0, 4), slice(4, 6), slice(6, None)
# Nearly all cells are background, so each class starts this improbable.
PRIOR = 0.01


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


@register
class CellBoxes(keras.layers.Layer):
    """From each level's maps of log-distances and class logits to one row for each cell."""

    def call(self, distances: list[Any], logits: list[Any]) -> Any:
        return ops.concatenate([self._level(*pair) for pair in zip(distances, logits, strict=True)], 1)

    def _level(self, distances: Any, logits: Any) -> Any:
        rows, columns = distances.shape[1:3]
        cell = np.array([1 / columns, 1 / rows], np.float32)
        centres = (np.indices((rows, columns))[::-1].reshape(2, -1).T + 0.5).astype(np.float32) * cell
        # A box starts four cells wide. The centre's columns get no distance.
        reach = ops.exp(ops.minimum(ops.reshape(distances, (-1, rows * columns, 4)), 8.0))
        places = ops.pad(reach * (2 * np.r_[-cell, cell]), [(0, 0), (0, 0), (0, 2)]) + np.tile(centres, 3)
        return ops.concatenate([places, ops.reshape(logits, (-1, rows * columns, logits.shape[-1]))], 2)


@register
class CellProbabilities(keras.layers.Layer):
    def call(self, cells: Any) -> Any:
        return ops.concatenate([cells[..., : CLASSES.start], ops.sigmoid(cells[..., CLASSES])], 2)


def detection_head(classes: int) -> Head:
    """A feature pyramid and a one-stage, anchor-free head. Each cell of each level predicts one box."""

    def head(maps: list[Tensor]) -> Tensor:
        levels = _pyramid(maps[-LEVELS:], min(CHANNELS, maps[-1].shape[-1]))
        distances = [_branch(x, 4, 0, f"level{n}_box") for n, x in enumerate(levels, 1)]
        logits = [
            _branch(x, classes, math.log(PRIOR / (1 - PRIOR)), f"level{n}_class") for n, x in enumerate(levels, 1)
        ]
        cells = CellBoxes(name=LOGITS, dtype="float32")(distances, logits)
        return CellProbabilities(name=PREDICTIONS, dtype="float32")(cells)

    return head


def _pyramid(maps: list[Tensor], channels: int) -> list[Tensor]:
    """Finest first. Each level adds the enlarged level above it to its own stage's map."""
    levels, above = list[Tensor](), None
    for number, x in reversed(list(enumerate(maps, 1))):
        name = f"level{number}"
        x = norm(conv(x, channels, 1, f"{name}_lateral_conv"), f"{name}_lateral_bn")
        if above is not None:
            above = layers.UpSampling2D(name=f"{name}_enlarge", **LAYOUT)(above)
            spare = [(0, large - own) for large, own in zip(above.shape[1:3], x.shape[1:3], strict=True)]
            if any(map(any, spare)):
                above = layers.Cropping2D(spare, name=f"{name}_crop", **LAYOUT)(above)
            x = layers.Add(name=f"{name}_add")([x, above])
        above = norm_relu(conv(x, channels, 3, f"{name}_conv"), name)
        levels.insert(0, above)
    return levels


def _branch(x: Tensor, outputs: int, bias: float, name: str) -> Tensor:
    x = norm_relu(conv(x, x.shape[-1], 3, f"{name}_conv"), name)
    start = {
        "kernel_initializer": keras.initializers.RandomNormal(0, 0.01),
        "bias_initializer": keras.initializers.Constant(bias),
    }
    return DirectConv2D(outputs, 1, name=name, dtype="float32", **start, **LAYOUT)(x)
