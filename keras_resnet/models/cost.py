"""Parameters and multiply-adds, counted from a built model. Batch norm's moving statistics are no parameters."""

import math
from dataclasses import dataclass

import keras

from keras_resnet.models.backbone import Stages


@dataclass
class Part:
    name: str
    shape: tuple[int, ...] = ()
    parameters: int = 0
    multiply_adds: int = 0


def parts(model: keras.Model) -> list[Part]:
    """The stem, each stage and the head. Any other kind of network is all head."""
    stages = Stages(model)
    groups = {**{stage.name: stage.layers for stage in stages}, "head": stages.head}
    return [_count(name, layers) for name, layers in groups.items() if layers]


def _count(name: str, layers: list[keras.Layer]) -> Part:
    part = Part(name, tuple(layers[-1].output.shape[1:]))
    for layer in layers:
        statistics = 2 * layer.moving_mean.shape[0] if isinstance(layer, keras.layers.BatchNormalization) else 0
        part.parameters += sum(math.prod(weight.shape) for weight in layer.weights) - statistics
        if isinstance(layer, keras.layers.Conv2D | keras.layers.Dense):
            part.multiply_adds += math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
    return part


def total(model: keras.Model) -> Part:
    each = parts(model)
    return Part("total", each[-1].shape, sum(p.parameters for p in each), sum(p.multiply_adds for p in each))
