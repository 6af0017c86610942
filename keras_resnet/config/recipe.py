"""How a network is trained: the options, the table of recipes, and a recipe with every value filled in."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from keras_resnet.config.architecture import SMALL_IMAGE, Architecture, Rate
from keras_resnet.config.record import AnyCase, Record

RecipeName = Annotated[Literal["fast", "paper", "finetune", "detect"], AnyCase]
Crop = Literal["shift", "resized", "scale_jitter", "zoom"]
LEAST_STEPS = 80
USUAL_MIN_AREA, WHOLE_MIN_AREA = 0.35, 0.85
# How many images a detector is shown by default, over all its epochs.
DETECTION_IMAGES = 2500


class Hyperparameters(Record):
    """What the user can set in any recipe."""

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
        default=None, description="initialise the first layer from the data, and branches small (default: on for fast)"
    )
    balance_classes: bool | None = Field(
        default=None, description="give each class the same total weight (default: on for finetune)"
    )
    small_steps: Rate | None = Field(
        default=None, description="share of steps, at the start, on images of 3/4 size (default: 0)"
    )


class RecipeOptions(Hyperparameters):
    recipe: RecipeName | None = Field(
        default=None,
        description="fast, paper, finetune or detect (default: detect for boxes, finetune with pretrained weights, "
        "else fast)",
    )
    epochs: NonNegativeInt | None = Field(
        default=None,
        description="length of the schedule; 0 fits the head alone (default: 30, or 15 from 10,000 images; 3 for "
        "finetune, which may stop at the head)",
    )


class Phase(Record):
    """One stretch of training."""

    name: str
    # "probe" fits the head alone, on features that are computed once. "descent" runs the optimizer's schedule.
    method: Literal["probe", "descent"] = "descent"
    # The first stage that trains: 0 is the stem, and -1 the last stage.
    first_stage: int = 0
    frozen_batch_norm: bool = False
    rate_factor: float = 1
    # Discard its weights unless validation loss falls.
    must_improve: bool = False
    # Judge that by the plan's metric, and by the loss only in a draw.
    judged_by_metric: bool = False
    # Skip it where the head leaves little to gain. Format versions 2 and 3 had the other names.
    skippable: bool = Field(
        default=False, validation_alias=AliasChoices("skippable", "needs_promise", "needs_clear_gain")
    )


ALL_AT_ONCE = (Phase(name="training"),)
HEAD = Phase(name="head", method="probe")
# Live batch norm would move the features from under the head, which a few epochs can't make up for.
FINE_TUNING = (HEAD, Phase(name="fine-tuning", frozen_batch_norm=True, must_improve=True, skippable=True))
# The stem and the first stage take a third of a step's time, and know nothing that is particular to ImageNet.
DETECTION = (Phase(name="training", first_stage=2, frozen_batch_norm=True),)
# Whoever sets one of these wants gradient descent, however good the head is.
DESCENT_OPTIONS = RecipeOptions.model_fields.keys() - {"recipe", "flip", "balance_classes", "head_start"}
# What each name stood for in format version 1, which stored the name alone.
_VERSION_1: dict[str, dict[str, Any]] = {
    "fast": {"phases": ALL_AT_ONCE},
    "paper": {"phases": ALL_AT_ONCE, "padding": "mean", "mirroring": "random"},
    "finetune": {
        "phases": (
            HEAD,
            Phase(name="last stage", first_stage=-1, frozen_batch_norm=True, must_improve=True),
            Phase(name="all layers", frozen_batch_norm=True, rate_factor=0.3, must_improve=True, skippable=True),
        )
    },
}


class Recipe(Hyperparameters):
    """The name is only a label. Training follows the other fields."""

    name: RecipeName
    phases: tuple[Phase, ...]
    optimizer: Literal["sgd", "muon", "adamw"]
    # These four always have a value. For the other hyperparameters, None is off.
    batch_size: int
    learning_rate: float
    weight_decay: float
    flip: bool
    # Under Muon, the rate of pretrained stages as a share of the head's. None where all layers are alike.
    backbone_rate: float | None = None
    steps_per_epoch: int
    steps: int
    warmup_steps: int = 0
    # Epochs between two validations. The last epoch always has one.
    validate_every: int = 1
    # Steps at which the rate is cut tenfold. With None it falls linearly to zero.
    cuts: tuple[int, ...] | None = None
    crop: Crop
    # The most that a zoom enlarges or shrinks a picture.
    zoom: float = 1
    shift: int = 0
    # The least share of a picture that a resized crop keeps.
    min_area: float = USUAL_MIN_AREA
    padding: Literal["reflect", "mean"] = "reflect"
    mirroring: Literal["alternating", "random"] = "alternating"

    @model_validator(mode="before")
    @classmethod
    def _filled_in_by_name(cls, values: Any) -> Any:
        return _VERSION_1.get(values.get("name", ""), {}) | values if isinstance(values, dict) else values

    @property
    def epochs(self) -> int:
        return -(-self.steps // self.steps_per_epoch)

    @property
    def fits_head(self) -> bool:
        return self.phases[0].method == "probe"

    @property
    def full_size_from(self) -> int:
        """The first step on images of full size."""
        return int((self.small_steps or 0) * self.steps)

    @property
    def alters_pixels(self) -> bool:
        """Whether training does more to an image than crop and mirror it."""
        return bool(self.mixup or self.cutmix or self.randaugment or self.small_steps)

    def describe(self) -> str:
        epochs = f"{self.epochs} epoch{'s' * (self.epochs > 1)}"
        return f"{epochs}, batch {self.batch_size}, {'' if self.flip else 'no '}flips"


class Workload(NamedTuple):
    """What a recipe's defaults follow from."""

    architecture: Architecture
    images: int
    side: int
    # The typical size of the pretrained kernels, or 0 from scratch.
    kernel_scale: float
    devices: int
    gpu: bool


def _fast(work: Workload) -> dict[str, Any]:
    batch, full = (64, 512) if work.side <= SMALL_IMAGE else (32, 128)
    if work.gpu:
        # As large as fills the cards, while an epoch keeps enough steps.
        batch = max(batch, min(full * work.devices, 2 ** int(math.log2(work.images / LEAST_STEPS))))
    values = {"optimizer": "muon", "learning_rate": 0.08, "weight_decay": 0.04, "label_smoothing": 0.1}
    return values | {"batch_size": batch, "epochs": 30 if work.images < 10_000 else 15, "head_start": True}


def _paper(work: Workload) -> dict[str, Any]:
    values = {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 1e-4, "padding": "mean", "mirroring": "random"}
    return values | {"batch_size": 128 if work.architecture.family == "cifar" else 256}


def _finetune(work: Workload) -> dict[str, Any]:
    values = {"optimizer": "adamw", "weight_decay": 0.01, "label_smoothing": 0.1, "balance_classes": True}
    # Kernels differ tenfold in scale between sets of weights, and Adam's steps don't adapt to that.
    values["learning_rate"] = float(f"{0.005 * work.kernel_scale:.2g}")
    # A few epochs have no time to learn from small crops.
    return values | {"batch_size": 32 if work.images < 20_000 else 64, "epochs": 3, "min_area": 0.7}


def _detect(work: Workload) -> dict[str, Any]:
    values = {"optimizer": "muon", "learning_rate": 0.03, "weight_decay": 0.04, "zoom": 1.3, "validations": 4}
    values["batch_size"] = 16 if work.gpu and work.images >= 1000 else 8
    epochs = min(100, max(6, round(DETECTION_IMAGES / work.images)))
    if work.kernel_scale:
        return values | {"epochs": epochs, "phases": DETECTION, "backbone_rate": 0.15}
    return values | {"epochs": 3 * epochs}


def _linear_schedule(work: Workload, epochs: int, per_epoch: int) -> dict[str, Any]:
    # A short run never gets far enough to overfit, so it gains from seeing nearly the same image again.
    shift = 0 if epochs <= 3 else max(1, work.side // (32 if epochs <= 10 else 16 if epochs <= 40 else 8))
    return {"steps": epochs * per_epoch, "warmup_steps": min(epochs * per_epoch // 10, 200), "shift": shift}


def _paper_schedule(work: Workload, epochs: int | None, per_epoch: int) -> dict[str, Any]:
    shift = work.side // 8 or 1
    if work.architecture.family == "imagenet":
        steps = min(90 * per_epoch, 600_000) if epochs is None else epochs * per_epoch
        return {"steps": steps, "cuts": (steps // 3, 2 * steps // 3), "shift": shift}
    steps = 64_000 if epochs is None else epochs * per_epoch
    warmup = min(400, steps // 4) if work.architecture.depth >= 110 else 0
    return {"steps": steps, "cuts": (steps // 2, 3 * steps // 4), "warmup_steps": warmup, "shift": shift}


class Preset(NamedTuple):
    """What a recipe's name stands for."""

    name: RecipeName
    defaults: Callable[[Workload], dict[str, Any]]
    schedule: Callable[..., dict[str, Any]] = _linear_schedule
    phases: tuple[Phase, ...] = ALL_AT_ONCE
    crop: Crop = "resized"
    # Whether it starts from ImageNet weights by default.
    pretrained: bool = False
    refused: tuple[str, ...] = ()

    @property
    def fits_head(self) -> bool:
        return self.phases[0].method == "probe"

    def crop_for(self, architecture: Architecture, side: int, keep_whole: bool) -> Crop:
        if self.crop == "zoom":
            return "zoom"
        if side <= SMALL_IMAGE or (self.crop == "scale_jitter" and architecture.family == "cifar"):
            return "shift"
        return "resized" if keep_whole else self.crop


PRESETS = {
    "fast": Preset("fast", _fast),
    "paper": Preset("paper", _paper, _paper_schedule, crop="scale_jitter"),
    "finetune": Preset("finetune", _finetune, phases=FINE_TUNING, pretrained=True),
    "detect": Preset(
        "detect", _detect, crop="zoom", pretrained=True, refused=("randaugment", "small_steps", "head_start")
    ),
}


def resolve_recipe(
    name: RecipeName,
    options: RecipeOptions,
    architecture: Architecture,
    *,
    images: int,
    side: int,
    flip: bool,
    keep_whole: bool = False,
    kernel_scale: float = 0,
    devices: int = 1,
    gpu: bool = False,
) -> Recipe:
    """The user's options over the named recipe's defaults, with epochs turned into steps."""
    preset, work = PRESETS[name], Workload(architecture, images, side, kernel_scale, devices, gpu)
    values: dict[str, Any] = dict.fromkeys(Hyperparameters.model_fields, 0) | {"flip": flip, "phases": preset.phases}
    values |= preset.defaults(work) | options.given(RecipeOptions)
    values |= {"name": name, "crop": preset.crop_for(architecture, side, keep_whole)}
    if keep_whole:
        values["min_area"] = WHOLE_MIN_AREA
    if options.epochs == 0:
        values["phases"] = (HEAD,)
    elif options.given(RecipeOptions).keys() & DESCENT_OPTIONS:
        values["phases"] = [phase.replace(skippable=False) for phase in values["phases"]]

    batch = min(values["batch_size"], images)
    if batch != options.batch_size:
        batch = batch // devices * devices or min(devices, images)
    values |= {"batch_size": batch, "steps_per_epoch": images // batch}
    values |= preset.schedule(work, values.get("epochs"), images // batch)
    if "validations" in values:
        values["validate_every"] = math.ceil(values["epochs"] / values["validations"])
    return Recipe.of({key: value for key, value in values.items() if key in Recipe.model_fields})
