"""What a user can ask of `train`, as flags, config keys or keywords, and the networks that are used by default."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, NonNegativeInt

from keras_resnet.config.architecture import Family, NetworkOptions
from keras_resnet.config.data import SplitOptions
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import PRESETS, RecipeOptions
from keras_resnet.config.record import AnyCase
from keras_resnet.errors import UserError

DEPTH: dict[Family, int] = {"imagenet": 18, "cifar": 20}
# The most accurate by cross-validation on a few hundred photos, of the networks that take seconds on a CPU.
PHOTO_NETWORK = {"depth": 50, "shortcut": "D"}
# How fine-tuning from "imagenet" weights sees a photo.
PHOTO_PREPROCESSING = Preprocessing(height=224, width=224, interpolation="bicubic")
SUMMARY_DEPTH = 50
SEARCH_DEPTHS: dict[Family, tuple[int, ...]] = {"imagenet": (18, 34), "cifar": (20, 32)}
PRETRAINED_SEARCH_DEPTHS = (18, 34, 50)
PRETRAINED_SEARCH_SHORTCUTS = ("B", "D")
# The paper's pairs for showing degradation.
STUDY_DEPTHS: dict[Family, tuple[int, ...]] = {"imagenet": (18, 34), "cifar": (20, 56)}

Precision = Annotated[Literal["float32", "mixed", "mixed_bfloat16", "mixed_float16"], AnyCase]
PathText = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Side = Annotated[int, Field(ge=4, le=2048)]
METRIC_HELP = (
    "the score that ranks: accuracy, balanced_accuracy or macro_f1; map, micro_f1 or macro_f1 for several labels; "
    "mae, rmse or r2 for numbers; map or map50 for boxes (default: the first, or balanced_accuracy for imbalanced "
    "classes)"
)


def _sides(value: Any) -> Any:
    sides = re.split(r"\s*[x\u00d7,]\s*", value.strip().lower()) if isinstance(value, str) else value
    return sides[0] if isinstance(sides, list | tuple) and len(set(sides)) == 1 else sides


Size = Annotated[Side | tuple[Side, Side], BeforeValidator(_sides)]


class TrainSettings(SplitOptions, RecipeOptions, NetworkOptions):
    weights: PathText | None = Field(
        default=None,
        description="imagenet, none, a hub name, a run, or a .keras or safetensors file "
        "(default: imagenet for photos, else none)",
    )
    size: Size | None = Field(
        default=None,
        description="the network's input in pixels: a side, or height and width such as 96x480 (default: 224 "
        "for photos; arrays keep their size)",
    )
    resize: Annotated[Literal["crop", "stretch", "pad"], AnyCase] | None = Field(
        default=None,
        description="crop, stretch or pad (default: stretch for fine-tuning, or where a crop would lose much)",
    )
    metric: Annotated[str, AnyCase] | None = Field(default=None, description=METRIC_HELP)
    seed: int = Field(default=0, ge=0, lt=2**31, description="seed of the split, the first weights and the data order")
    precision: Precision | None = Field(
        default=None,
        description="float32, mixed, mixed_bfloat16 or mixed_float16 (default: the fastest for the device)",
    )
    xla: bool | None = Field(default=None, description="compile the step with XLA (default: on for a GPU)")
    checkpoint_seconds: NonNegativeInt = Field(default=60, description="time between checkpoints inside an epoch")

    @property
    def height_and_width(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def starting_weights(self, *, photos: bool) -> str:
        """Photos, and a head that is fitted alone, start from ImageNet unless the recipe trains from scratch."""
        if self.weights is None:
            pretrained = PRESETS[self.recipe].pretrained if self.recipe else photos or self.epochs == 0
            return "imagenet" if pretrained else "none"
        return self.weights.lower() if self.weights.lower() in ("none", "imagenet") else self.weights

    @classmethod
    def gather(cls, config: str | Path | None, overrides: Mapping[str, Any]) -> Self:
        """A config file's values under those given directly."""
        if "weights" in overrides and overrides["weights"] is None:
            overrides = {**overrides, "weights": "none"}
        return cls.of({**read_config(config), **{k: v for k, v in overrides.items() if v is not None}})


def default_family(settings: TrainSettings, *, photos: bool, large: bool) -> Family:
    """Four stages for ImageNet weights and for images over 64 pixels, else three."""
    pretrained = settings.starting_weights(photos=photos) == "imagenet"
    return settings.family or ("imagenet" if large or pretrained else "cifar")


def read_config(path: str | Path | None) -> dict[str, Any]:
    """Read YAML or JSON. Every scalar stays text until its field says what it is."""
    if path is None:
        return {}
    try:
        values = yaml.load(Path(path).read_bytes(), yaml.BaseLoader) or {}
    except FileNotFoundError:
        raise UserError(f"There is no config file {path}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML or JSON: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `name: value` lines, such as `epochs: 5`.")
    named = {key.strip().lower().replace("-", "_"): value for key, value in values.items()}
    if named.get("weights") in ("null", "~"):
        named["weights"] = "none"
    return {key: value for key, value in named.items() if value not in ("", "null", "~")}
