"""A network's record with its tensors, apart from any Keras model."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from keras_resnet.config.model import ModelRecord
from keras_resnet.errors import UserError
from keras_resnet.models.backbone import Stages, leaf_layers
from keras_resnet.models.heads import LOGITS
from keras_resnet.models.names import WEIGHTED_PARTS, layer_name, places

Tensors = dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Weights:
    """Without a `source`, it stands for a network that starts from random weights."""

    record: ModelRecord
    source: str | None = None
    # By our layer names, in Keras's order and layout.
    tensors: Tensors = field(default_factory=dict)
    # Whether blocks were added that have yet to be trained.
    grown: bool = False

    def changed(self, **fields: Any) -> "Weights":
        """The same tensors, under a record with other values in these fields."""
        return replace(self, record=self.record.replace(**fields))

    @property
    def kernel_scale(self) -> float:
        """The typical size of a convolution's weights in the last stage."""
        architecture = self.record.architecture
        last = [place for place in places(architecture) if place[0] == len(architecture.stages)]
        found = (self.tensors.get(layer_name(place, part)) for place in last for part in WEIGHTED_PARTS)
        return float(np.median([values[0].std() for values in found if values and values[0].ndim == 4]))

    def load_into(self, model: keras.Model, *, head: bool) -> None:
        """Set every layer, or none. Without `head`, the classifier stays fresh, as do head layers that these lack."""
        fresh = [] if head else [each for each in Stages(model).head if each.name == LOGITS or not self._fits(each)]
        layers = [layer for layer in _weighted(model) if layer not in fresh]
        for layer in layers:
            if not self._fits(layer):
                wanted, found = self._shapes(layer)
                raise UserError(
                    f"{self.source} doesn't fit: layer {layer.name} needs shapes {wanted}, and has {found}."
                )
        for layer in layers:
            for weight, tensor in zip(layer.weights, self.tensors[layer.name], strict=True):
                weight.assign(tensor)

    def _shapes(self, layer: keras.Layer) -> tuple[list[Any], list[Any]]:
        return [tuple(w.shape) for w in layer.weights], [tensor.shape for tensor in self.tensors.get(layer.name, [])]

    def _fits(self, layer: keras.Layer) -> bool:
        return operator.eq(*self._shapes(layer))


def tensors_of(model: keras.Model) -> Tensors:
    return {layer.name: layer.get_weights() for layer in _weighted(model)}


def _weighted(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in leaf_layers(model) if layer.weights]
