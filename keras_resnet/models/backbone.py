"""A built network, seen as its stages, and what each costs in parameters and multiply-adds."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import keras

from keras_resnet.models.layers import FusedBatchNormalization
from keras_resnet.models.names import FINAL_NORM, NORMALISE, stage_name
from keras_resnet.runtime.private import heed_next_trainable


@dataclass(frozen=True)
class Stage:
    name: str
    layers: list[keras.Layer]
    output: keras.KerasTensor
    # Of the output, against the network's input.
    stride: int

    @property
    def channels(self) -> int:
        return self.output.shape[-1]


class Stages:
    """`stages[0]` is the stem, and `stages[n]` is stage n. `head` holds the layers after the last of them."""

    def __init__(self, model: keras.Model) -> None:
        """Keras lists layers by depth. A stage's output has a depth of its own, so its layers are contiguous."""
        self.model, layers = model, model.layers
        position = {layer.name: index for index, layer in enumerate(layers)}
        names = itertools.takewhile(position.__contains__, map(stage_name, itertools.count(1)))
        ends = {name: position[name] for name in names}
        self._stages: list[Stage] = []
        start, stride = 0, 1
        if ends:
            start = position[NORMALISE] + 1
            ends = {"stem": position.get("stem_pool") or position["stem_relu"], **ends}
        for name, end in ends.items():
            own = list(_leaves(layers[start : end + 1]))
            # The stem's strides follow one another. A stage has one, in its first branch and shortcut alike.
            strides = [getattr(layer, "strides", (1,))[0] for layer in own]
            stride *= math.prod(strides) if name == "stem" else max(strides)
            self._stages.append(Stage(name, own, layers[end].output, stride))
            start = end + 1
        self.head = list(_leaves(layers[start:]))

    def __getitem__(self, number: int) -> Stage:
        return self._stages[number]

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._stages)

    @property
    def outputs(self) -> dict[str, keras.KerasTensor]:
        """Each stage's feature map, without the stem's."""
        return {stage.name: stage.output for stage in self._stages[1:]}

    def train_from(self, first: int) -> None:
        """Freeze the stem and the stages before number `first`, and unfreeze the rest. -1 is the last stage."""
        frozen = {layer for stage in self._stages[:first] for layer in stage.layers}
        for layer in self._layers():
            layer.trainable = layer not in frozen
        heed_next_trainable(self.model)

    def freeze_batch_norm(self, frozen: bool = True) -> None:
        # A detector's head is new, and has no statistics yet that could be kept.
        new = [layer for layer in self.head if layer.name != FINAL_NORM]
        for layer in self._layers():
            if isinstance(layer, FusedBatchNormalization) and layer not in new:
                layer.frozen = frozen

    def _layers(self) -> list[keras.Layer]:
        return [*(layer for stage in self._stages for layer in stage.layers), *self.head]


def leaf_layers(model: keras.Model) -> Iterator[keras.Layer]:
    return _leaves(model.layers)


def layers_by_name(model: keras.Model) -> dict[str, keras.Layer]:
    return {layer.name: layer for layer in leaf_layers(model)}


def _leaves(layers: list[keras.Layer]) -> Iterator[keras.Layer]:
    for layer in layers:
        yield from leaf_layers(layer) if isinstance(layer, keras.Model) else [layer]


@dataclass
class Part:
    """Batch norm's moving statistics are no parameters."""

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
