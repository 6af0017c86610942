"""Add blocks to a set of weights, or take blocks away."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from keras_resnet.config.architecture import BRANCH_LAYERS
from keras_resnet.errors import UserError
from keras_resnet.models.blocks import EPSILON
from keras_resnet.models.names import Place, block_name, place_of
from keras_resnet.models.network import build
from keras_resnet.pretrained.weights import Weights, tensors_of


def grown(weights: Weights, stages: Sequence[int]) -> Weights:
    """Append blocks that start as identities, so that the outputs stay the same. Other changes are left alone."""
    own = weights.architecture
    if len(stages) != len(own.stages) or sum(stages) <= sum(own.stages) or min(np.subtract(stages, own.stages)) < 0:
        return weights
    if not own.has_identity_shortcuts and (own.shortcut, own.merge, own.shortcut_scale) != ("C", "add", 1):
        raise UserError(f"{weights.source} can't grow: without plain added shortcuts, no new block is an identity.")
    if own.shortcut == "C" and own.version == "v2":
        raise UserError(f"{weights.source} can't grow: in v2, shortcut C sees only the activated input.")

    deeper = own.but(stages=stages)
    tensors = tensors_of(build(deeper, weights.preprocessing.shape, None, normalisation=weights.normalisation))
    last = f"_{'conv' if own.version == 'v2' else 'bn'}{BRANCH_LAYERS[own.block]}"
    for name in tensors.keys() - weights.tensors.keys():
        first = tensors[name][0]
        if name.endswith(last):
            tensors[name][0] = np.zeros_like(first)
        elif name.endswith("_shortcut_conv"):
            tensors[name][0] = np.eye(first.shape[-1], dtype=np.float32)[None, None]
        elif name.endswith("_shortcut_bn"):
            tensors[name][-1] = np.full_like(first, 1 - EPSILON)
    return replace(weights, architecture=deeper, tensors=tensors | weights.tensors, grown=True)


def removable_blocks(weights: Weights) -> list[Place]:
    """The (stage, block) places that keep the shape: all but each stage's first."""
    own = weights.architecture
    if not own.has_identity_shortcuts:
        raise UserError(
            f"The blocks of {weights.source} have no identity shortcut to take their place. "
            "Use a model with shortcut A, B or D."
        )
    places = [(stage, number) for stage, blocks in enumerate(own.stages, 1) for number in range(2, blocks + 1)]
    if not places:
        raise UserError(f"{weights.source} has one block per stage, and none can be spared. Use a deeper model.")
    return places


def without_blocks(weights: Weights, dropped: Collection[Place]) -> Weights:
    kept = [
        [(stage, number) for number in range(1, blocks + 1) if (stage, number) not in dropped]
        for stage, blocks in enumerate(weights.architecture.stages, 1)
    ]
    moves = {old: (old[0], number) for places in kept for number, old in enumerate(places, 1)}
    shallower = weights.architecture.but(stages=[len(places) for places in kept])
    return replace(moved(weights, {**dict.fromkeys(dropped), **moves}), architecture=shallower)


def moved(weights: Weights, moves: Mapping[Place, Place | None]) -> Weights:
    """Give blocks new places. None removes a block's weights."""
    tensors = {}
    for name, values in weights.tensors.items():
        if old := place_of(name):
            if (new := moves.get(old, old)) is None:
                continue
            name = block_name(new) + name.removeprefix(block_name(old))
        tensors[name] = values
    return replace(weights, tensors=tensors)
