"""The layers' names. They are stable, and weights are matched by them. They are made here, and never taken apart."""

from keras_resnet.config.architecture import BRANCH_LAYERS, Architecture

# A block's stage and its number there, both counted from 1.
Place = tuple[int, int]

NORMALISE = "normalise"
POOLED, FEATURES, LOGITS, PREDICTIONS = "pooled", "features", "logits", "predictions"
# In v2, the batch norm that closes the last stage.
FINAL_NORM = "final_bn"
# Every layer with weights that a block can have.
WEIGHTED_PARTS = (
    *("conv1", "conv2", "conv3", "bn0", "bn1", "bn2", "bn3", "se_reduce", "se_expand"),
    *("shortcut_conv", "shortcut_bn", "merge_conv", "merge_bn"),
)


def stage_name(stage: int) -> str:
    return f"stage{stage}"


def block_name(place: Place) -> str:
    return f"{stage_name(place[0])}_block{place[1]}"


def layer_name(place: Place, part: str) -> str:
    return f"{block_name(place)}_{part}"


def places(architecture: Architecture) -> list[Place]:
    return [(stage, n) for stage, blocks in enumerate(architecture.stages, 1) for n in range(1, blocks + 1)]


def branch_end(architecture: Architecture) -> str:
    """The last part of a residual branch that has weights, whose scale is the branch's."""
    return f"{'conv' if architecture.version == 'v2' else 'bn'}{BRANCH_LAYERS[architecture.block]}"
