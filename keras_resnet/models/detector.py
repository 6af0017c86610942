"""A feature pyramid and a one-stage, anchor-free head. Each cell of each level predicts one box."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_resnet.models.blocks import LAYOUT, Tensor, conv, norm, norm_relu
from keras_resnet.models.heads import LOGITS, PREDICTIONS, Head
from keras_resnet.models.layers import DirectConv2D, register

LEVELS, CHANNELS = 4, 64
# The output's columns. Corners and the cell's centre are fractions of the input, and a column for each class follows.
CORNERS, CENTRE, CLASSES = slice(0, 4), slice(4, 6), slice(6, None)
# Nearly all cells are background, so each class starts this improbable.
PRIOR = 0.01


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
    def head(maps: list[Tensor]) -> Tensor:
        levels = _pyramid(maps[-LEVELS:], min(CHANNELS, maps[-1].shape[-1]))
        distances = [_branch(x, 4, 0, f"level{n}_box") for n, x in enumerate(levels, 1)]
        logits = [
            _branch(x, classes, math.log(PRIOR / (1 - PRIOR)), f"level{n}_class") for n, x in enumerate(levels, 1)
        ]
        cells = CellBoxes(name=LOGITS, dtype="float32")(distances, logits)
        return CellProbabilities(name=PREDICTIONS, dtype="float32")(cells)

    return head


def is_detector(model: keras.Model) -> bool:
    """Also true of a functional or Sequential model that ends in one."""
    last = model.layers[-1] if model.layers else None
    return is_detector(last) if isinstance(last, keras.Model) else isinstance(last, CellProbabilities)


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
