"""A set of weights with all that must travel with it."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_resnet.config.architecture import Architecture
from keras_resnet.config.model import ModelRecord
from keras_resnet.config.preprocessing import Normalisation, Preprocessing
from keras_resnet.errors import UserError
from keras_resnet.models.network import build, leaf_layers

Tensors = dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Weights:
    source: str
    architecture: Architecture
    normalisation: Normalisation
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
    licence: str | None
    # By our layer names, in Keras's order and layout.
    tensors: Tensors
    grown: bool = False

    @property
    def kernel_scale(self) -> float:
        """The typical size of a convolution's weights in the last stage."""
        last = f"stage{len(self.architecture.stages)}"
        kernels = [values[0] for name, values in self.tensors.items() if name.startswith(last) and values[0].ndim == 4]
        return float(np.median([kernel.std() for kernel in kernels]))

    def record(self, *, head: bool) -> ModelRecord:
        """For a network with these weights. Without `head`, its classes and their preprocessing are the user's."""
        record = ModelRecord(architecture=self.architecture, licence=self.licence)
        return record.but(class_names=self.class_names, preprocessing=self.preprocessing) if head else record

    def model(self, **options: Any) -> keras.Model:
        """The whole network with its own head. `options` are those of the builder."""
        options = {"inputs": self.preprocessing.shape, "normalisation": self.normalisation, **options}
        model = build(self.architecture, classes=len(self.class_names), record=self.record(head=True), **options)
        self.load_into(model, head=True)
        return model

    def load_into(self, model: keras.Model, *, head: bool) -> None:
        """Set every layer, or none. Without `head`, the classifier keeps its fresh weights."""
        layers = [layer for layer in _weighted(model) if head or layer.name != "logits"]
        for layer in layers:
            wanted = [tuple(weight.shape) for weight in layer.weights]
            found = [tensor.shape for tensor in self.tensors.get(layer.name, [])]
            if wanted != found:
                raise UserError(
                    f"{self.source} doesn't fit: layer {layer.name} needs shapes {wanted}, and has {found}."
                )
        for layer in layers:
            for weight, tensor in zip(layer.weights, self.tensors[layer.name], strict=True):
                weight.assign(tensor)


def tensors_of(model: keras.Model) -> Tensors:
    return {layer.name: layer.get_weights() for layer in _weighted(model)}


def _weighted(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in leaf_layers(model) if layer.weights]
