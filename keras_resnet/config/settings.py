"""What a user can ask of `train`. The same fields are flags, config keys and keyword arguments."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from keras_resnet.config.architecture import NetworkOptions, Rate
from keras_resnet.config.data import SplitOptions
from keras_resnet.config.record import AnyCase, Record
from keras_resnet.errors import UserError

RecipeName = Annotated[Literal["fast", "paper", "finetune", "detect"], AnyCase]
Precision = Annotated[Literal["float32", "mixed", "mixed_bfloat16", "mixed_float16"], AnyCase]
PathText = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Side = Annotated[int, Field(ge=4, le=2048)]
METRIC_HELP = (
    "the score that ranks: accuracy, balanced_accuracy or macro_f1; map, micro_f1 or macro_f1 for several labels; "
    "map or map50 for boxes (default: the first, or balanced_accuracy for imbalanced classes)"
)


def _sides(value: Any) -> Any:
    sides = re.split(r"\s*[x\u00d7,]\s*", value.strip().lower()) if isinstance(value, str) else value
    return sides[0] if isinstance(sides, list | tuple) and len(set(sides)) == 1 else sides


Size = Annotated[Side | tuple[Side, Side], BeforeValidator(_sides)]


class RecipeOptions(Record):
    recipe: RecipeName | None = Field(
        default=None,
        description="fast, paper, finetune or detect (default: detect for boxes, finetune with pretrained weights, "
        "else fast)",
    )
    epochs: PositiveInt | None = Field(
        default=None,
        description="length of the schedule (default: 30, or 15 from 10,000 images; 3 for finetune, which may "
        "stop at the head)",
    )
    batch_size: PositiveInt | None = Field(
        default=None,
        description="images per step, over all devices (default: 32, or 64 for small images from scratch; more "
        "for paper and on a GPU)",
    )
    learning_rate: PositiveFloat | None = Field(
        default=None,
        description="peak learning rate (default: 0.08 for fast, 0.1 for paper, by the weights for finetune)",
    )
    weight_decay: NonNegativeFloat | None = Field(
        default=None,
        description="in the terms of the recipe's optimizer (default: 0.04 for fast, 1e-4 for paper, 0.01 for "
        "finetune)",
    )
    flip: bool | None = Field(default=None, description="mirror training images (default: by the data)")
    label_smoothing: Rate | None = Field(
        default=None, description="share of each label spread over all classes (default: 0.1, or 0 for paper)"
    )
    mixup: NonNegativeFloat | None = Field(default=None, description="Mixup's alpha, such as 0.2 (default: off)")
    cutmix: NonNegativeFloat | None = Field(default=None, description="CutMix's alpha, such as 1 (default: off)")
    randaugment: Rate | None = Field(default=None, description="RandAugment's strength, such as 0.3 (default: off)")
    weight_averaging: Rate | None = Field(
        default=None, description="momentum of a moving average of weights, such as 0.99 (default: off)"
    )
    head_start: bool | None = Field(
        default=None, description="a decorrelating first layer and small branches at first (default: on for fast)"
    )
    balance_classes: bool | None = Field(
        default=None, description="give each class the same total weight (default: on for finetune)"
    )
    small_steps: Rate | None = Field(
        default=None, description="share of steps, at the start, on images of 3/4 size (default: 0)"
    )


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
        """By default photos start from ImageNet, unless a recipe that trains from scratch is asked for."""
        if self.weights is None:
            return "imagenet" if self.recipe in ("finetune", "detect") or (photos and self.recipe is None) else "none"
        return self.weights.lower() if self.weights.lower() in ("none", "imagenet") else self.weights

    @classmethod
    def gather(cls, config: str | Path | None, overrides: Mapping[str, Any]) -> Self:
        """A config file's values under those given directly."""
        if "weights" in overrides and overrides["weights"] is None:
            overrides = {**overrides, "weights": "none"}
        return cls.of({**read_config(config), **{k: v for k, v in overrides.items() if v is not None}})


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
