"""What a network is: the options that a user gives, and the settled record that the builder reads."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from keras_resnet.config.record import AnyCase, CommaList, Record
from keras_resnet.errors import UserError


def _shortcut_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return "none" if value.strip().lower() == "none" else value.strip().upper()


Family = Annotated[Literal["imagenet", "cifar"], AnyCase]
Block = Annotated[Literal["basic", "bottleneck", "single"], AnyCase]
Shortcut = Annotated[Literal["A", "B", "C", "D", "none"], BeforeValidator(_shortcut_name)]
Version = Annotated[Literal["v1", "v1.5", "v2"], AnyCase]
Stem = Annotated[Literal["7x7", "3x3", "deep"], AnyCase]
Merge = Annotated[Literal["add", "concat"], AnyCase]
Width = Annotated[float, Field(gt=0, le=32)]
Rate = Annotated[float, Field(ge=0, lt=1)]

MAX_DEPTH = 2000
SMALL_IMAGE = 64
BRANCH_LAYERS = {"single": 1, "basic": 2, "bottleneck": 3}
FOUR_STAGE: dict[int, tuple[Block, tuple[int, ...]]] = {
    18: ("basic", (2, 2, 2, 2)),
    34: ("basic", (3, 4, 6, 3)),
    50: ("bottleneck", (3, 4, 6, 3)),
    101: ("bottleneck", (3, 4, 23, 3)),
    152: ("bottleneck", (3, 8, 36, 3)),
}


class Architecture(Record):
    family: Family
    stages: tuple[PositiveInt, ...]
    block: Block
    shortcut: Shortcut
    stem: Stem
    version: Version = "v1"
    width: Width = 1
    groups: PositiveInt = 1
    group_width: PositiveInt | None = None
    squeeze_excite: Rate = 0
    dropout: Rate = 0
    stochastic_depth: Rate = 0
    zero_init: bool = False
    shortcut_scale: float = 1
    merge: Merge = "add"

    @property
    def depth(self) -> int:
        return sum(self.stages) * BRANCH_LAYERS[self.block] + 2

    @property
    def name(self) -> str:
        return f"{'plain' if self.shortcut == 'none' else 'resnet'}{self.depth}"

    @property
    def usual_side(self) -> int:
        return 224 if self.family == "imagenet" else 32

    @property
    def has_identity_shortcuts(self) -> bool:
        return self.shortcut in ("A", "B", "D") and self.merge == "add" and self.shortcut_scale == 1

    def stage_width(self, stage: int) -> int:
        """Channels of a basic block in a stage, counted from 1."""
        return max(1, round((64 if self.family == "imagenet" else 16) * 2 ** (stage - 1) * self.width))

    def canonical(self) -> "Architecture":
        """One record for all that build the same network: v1.5 only moves a bottleneck's stride."""
        return self.replace(version="v1") if self.version == "v1.5" and self.block != "bottleneck" else self


class NetworkOptions(Record):
    depth: PositiveInt | None = Field(
        default=None,
        description="18, 34, 50, 101, 152, or 6n+2 such as 20 and 56 (default: 50 for photos, 20 for small arrays)",
    )
    stages: Annotated[tuple[PositiveInt, ...], CommaList, Field(min_length=1, max_length=6)] | None = Field(
        default=None, description="blocks per stage in place of a depth, such as 3,4,6,3"
    )
    family: Family | None = Field(
        default=None, description="imagenet for four stages, or cifar for three (default: by the depth)"
    )
    block: Block | None = Field(default=None, description="basic, bottleneck or single (default: by the depth)")
    shortcut: Shortcut | None = Field(
        default=None,
        description="A, B, C, D or none (default: A for three stages, B for four, D for the default photo network)",
    )
    version: Version | None = Field(
        default=None,
        description="v1 as in the paper, v1.5, or v2 for pre-activation (default: v1, or that of the weights)",
    )
    width: Width | None = Field(default=None, description="factor on every layer's channels (default: 1)")
    stem: Stem | None = Field(
        default=None, description="7x7, 3x3 or deep (default: 7x7, or 3x3 for three stages or up to 64 pixels)"
    )
    groups: PositiveInt | None = Field(
        default=None, description="groups of a bottleneck's 3x3 convolution, as in ResNeXt (default: 1)"
    )
    group_width: PositiveInt | None = Field(default=None, description="channels per group in the first stage")
    squeeze_excite: Rate | None = Field(
        default=None, description="squeeze-and-excitation ratio, such as 0.0625 (default: off)"
    )
    dropout: Rate | None = Field(default=None, description="dropout rate before the classifier (default: 0)")
    stochastic_depth: Rate | None = Field(
        default=None, description="chance of skipping the last block's branch (default: 0)"
    )
    zero_init: bool | None = Field(default=None, description="start every branch at zero (default: off)")
    shortcut_scale: float | None = Field(default=None, description="constant factor on the shortcut (default: 1)")
    merge: Merge | None = Field(
        default=None, description="add, or concat to concatenate branch and shortcut (default: add)"
    )

    def architecture(self, image_side: int | None = None) -> Architecture:
        """Fill in the paper's choice wherever the user made none."""
        family, block, stages = self._layout()
        small = family == "cifar" or (image_side is not None and image_side <= SMALL_IMAGE)
        defaults = {"shortcut": "A" if family == "cifar" else "B", "stem": "3x3" if small else "7x7"}
        layout = {"family": family, "block": block, "stages": stages}
        architecture = Architecture.of(defaults | self.given(Architecture) | layout)
        if self.depth and self.stages and self.depth != architecture.depth:
            raise UserError(f"Stages {self.stages} make depth {architecture.depth}, not {self.depth}. Give only one.")
        _check(architecture)
        return architecture

    def _layout(self) -> tuple[Family, Block, tuple[int, ...]]:
        if self.stages:
            return self.family or ("cifar" if len(self.stages) == 3 else "imagenet"), self.block or "basic", self.stages
        if self.depth is None:
            raise UserError("Give a depth, such as 20 or 50, or a list of stage depths.")
        if (self.family or family_of([self.depth])) == "imagenet":
            if self.depth not in FOUR_STAGE:
                raise UserError(f"Four-stage depths are 18, 34, 50, 101 and 152, not {self.depth}. Or give stages.")
            block, stages = FOUR_STAGE[self.depth]
            if self.block not in (None, block):
                raise UserError(f"Depth {self.depth} has {block} blocks. For {self.block} blocks, give stages.")
            return "imagenet", block, stages
        block = self.block or "basic"
        step = 3 * BRANCH_LAYERS[block]
        blocks, rest = divmod(self.depth - 2, step)
        if rest or blocks < 1:
            below = max(blocks, 1) * step + 2
            raise UserError(
                f"There is no depth {self.depth}: three-stage nets have {step}n+2 layers, such as {below} or "
                f"{below + step}, and four-stage nets have 18, 34, 50, 101 or 152."
            )
        return "cifar", block, (blocks,) * 3


def family_of(depths: Sequence[int]) -> Family:
    """One family for all the depths: 50 is four-stage beside 34, and three-stage beside 20."""
    if all(depth in FOUR_STAGE for depth in depths):
        return "imagenet"
    four_stage_only = [depth for depth in depths if depth in FOUR_STAGE and depth % 6 != 2]
    three_stage_only = [depth for depth in depths if depth not in FOUR_STAGE and depth % 6 == 2]
    if four_stage_only and three_stage_only:
        raise UserError(
            f"Depth {four_stage_only[0]} is a four-stage net and depth {three_stage_only[0]} a three-stage net. "
            "Search one family at a time."
        )
    return "imagenet" if four_stage_only else "cifar"


def _check(architecture: Architecture) -> None:
    if architecture.depth > MAX_DEPTH:
        raise UserError(f"Depth {architecture.depth} is past the limit of {MAX_DEPTH} layers.")
    if (architecture.groups > 1 or architecture.group_width) and architecture.block != "bottleneck":
        raise UserError("Groups need bottleneck blocks: use depth 50 or more, or set block to bottleneck.")
    needs_shortcut = architecture.stochastic_depth or architecture.zero_init or architecture.merge == "concat"
    if architecture.shortcut == "none" and (needs_shortcut or architecture.shortcut_scale != 1):
        raise UserError("stochastic_depth, zero_init, shortcut_scale and merge need a shortcut other than none.")
