"""Parameters and multiply-adds, counted from a built model."""

import math
from dataclasses import dataclass

import keras

from keras_resnet.models.network import leaf_layers


@dataclass
class Part:
    name: str
    shape: tuple[int, ...] = ()
    parameters: int = 0
    multiply_adds: int = 0


def parts(model: keras.Model) -> list[Part]:
    """The stem, each stage and the head. Parameters leave out batch norm's moving statistics."""
    found: dict[str, Part] = {}
    for layer in leaf_layers(model):
        prefix = layer.name.split("_")[0]
        if prefix in ("images", "normalise", "grey"):
            continue
        name = prefix if prefix.startswith(("stem", "stage")) else "head"
        part = found.setdefault(name, Part(name))
        part.shape = tuple(layer.output.shape[1:])
        part.parameters += sum(math.prod(w.shape) for w in layer.weights if not w.name.startswith("moving_"))
        if isinstance(layer, keras.layers.Conv2D | keras.layers.Dense):
            part.multiply_adds += math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
    return list(found.values())


def total(model: keras.Model) -> Part:
    each = parts(model)
    return Part("total", each[-1].shape, sum(p.parameters for p in each), sum(p.multiply_adds for p in each))
