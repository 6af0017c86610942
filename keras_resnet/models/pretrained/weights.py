"""A network's record with its tensors, apart from any Keras model, and changes to its blocks and channels."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from keras_resnet.config.model import ModelRecord
from keras_resnet.errors import UserError
from keras_resnet.models.backbone import Stages, leaf_layers
from keras_resnet.models.blocks import EPSILON
from keras_resnet.models.names import LOGITS, WEIGHTED_PARTS, Place, branch_end, layer_name, places
from keras_resnet.models.network import build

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


def grown(weights: Weights, stages: Sequence[int]) -> Weights:
    """Append blocks that start as identities, so that the outputs stay the same. Other changes are left alone."""
    own = weights.record.architecture
    if len(stages) != len(own.stages) or sum(stages) <= sum(own.stages) or min(np.subtract(stages, own.stages)) < 0:
        return weights
    if not own.has_identity_shortcuts and (own.shortcut, own.merge, own.shortcut_scale) != ("C", "add", 1):
        raise UserError(f"{weights.source} can't grow: without plain added shortcuts, no new block is an identity.")
    if own.shortcut == "C" and own.version == "v2":
        raise UserError(f"{weights.source} can't grow: in v2, shortcut C sees only the activated input.")

    deeper = weights.changed(architecture=own.replace(stages=stages))
    tensors = tensors_of(build(deeper.record))
    for place in set(places(deeper.record.architecture)) - set(places(own)):
        end = tensors[layer_name(place, branch_end(own))]
        end[0] = np.zeros_like(end[0])
        if own.shortcut == "C":
            kernel, norm = (tensors[layer_name(place, part)] for part in ("shortcut_conv", "shortcut_bn"))
            kernel[0] = np.eye(kernel[0].shape[-1], dtype=np.float32)[None, None]
            norm[-1] = np.full_like(norm[-1], 1 - EPSILON)
    return replace(deeper, tensors=tensors | weights.tensors, grown=True)


def removable_blocks(weights: Weights) -> list[Place]:
    """The (stage, block) places that keep the shape: all but each stage's first."""
    if not weights.record.architecture.has_identity_shortcuts:
        raise UserError(
            f"The blocks of {weights.source} have no identity shortcut to take their place. "
            "Use a model with shortcut A, B or D."
        )
    if not (found := [place for place in places(weights.record.architecture) if place[1] > 1]):
        raise UserError(f"{weights.source} has one block per stage, and none can be spared. Use a deeper model.")
    return found


def without_blocks(weights: Weights, dropped: Collection[Place]) -> Weights:
    own = weights.record.architecture
    kept = [place for place in places(own) if place not in dropped]
    shallower = own.replace(stages=[sum(stage == n for stage, _ in kept) for n in range(1, len(own.stages) + 1)])
    moves = dict(zip(kept, places(shallower), strict=True))
    return moved(weights, {**dict.fromkeys(dropped), **moves}).changed(architecture=shallower)


def moved(weights: Weights, moves: Mapping[Place, Place | None]) -> Weights:
    """Give blocks new places. None removes a block's weights."""
    names = {
        layer_name(old, part): new and layer_name(new, part) for old, new in moves.items() for part in WEIGHTED_PARTS
    }
    tensors = {new: values for name, values in weights.tensors.items() if (new := names.get(name, name))}
    return replace(weights, tensors=tensors)


def with_channels(weights: Weights, channels: int) -> Weights:
    """The first convolution's filters repeat over the new channels, and are scaled to keep the size of its response."""
    record = weights.record
    own = len(record.normalisation.mean)
    # A network for colour repeats grey input by itself.
    if channels == own or (channels, own) == (1, 3):
        return weights
    first, chosen = "stem_conv1" if record.architecture.stem == "deep" else "stem_conv", np.arange(channels) % own
    kernel = weights.tensors[first][0][:, :, chosen] * (own / channels)
    return replace(weights, tensors=weights.tensors | {first: [kernel]}).changed(
        normalisation=record.normalisation.for_channels(channels),
        preprocessing=record.preprocessing.replace(channels=channels),
    )
