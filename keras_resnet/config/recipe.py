"""The recipes, with epochs turned into steps."""

import math
from functools import partial
from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from keras_resnet.config.architecture import SMALL_IMAGE, Architecture
from keras_resnet.config.record import Record
from keras_resnet.config.settings import RecipeName, RecipeOptions
from keras_resnet.errors import UserError

LEAST_STEPS = 80
# A few epochs of fine-tuning have no time to learn from small crops.
USUAL_MIN_AREA, FINE_TUNING_MIN_AREA, WHOLE_MIN_AREA = 0.35, 0.7, 0.85


class Phase(Record):
    """One stretch of training."""

    name: str
    # "probe" fits the classifier alone, on features that are computed once. "descent" runs the optimizer's schedule.
    method: Literal["probe", "descent"] = "descent"
    # The first stage that trains: 0 is the stem, and -1 the last stage.
    first_stage: int = 0
    frozen_batch_norm: bool = False
    rate_factor: float = 1
    # Discard its weights unless validation loss falls.
    must_improve: bool = False
    # Judge that by the plan's metric, and by the loss only in a draw.
    judged_by_metric: bool = False
    # Skip it unless the head's mistakes promise a gain. Format version 2 had the other name.
    needs_promise: bool = Field(default=False, validation_alias=AliasChoices("needs_promise", "needs_clear_gain"))


ALL_AT_ONCE = (Phase(name="training"),)
HEAD = Phase(name="head", method="probe")
# Live batch norm would move the features from under the head, which a few epochs can't make up for.
FINE_TUNING = (HEAD, Phase(name="fine-tuning", frozen_batch_norm=True, must_improve=True, needs_promise=True))
# The stem and the first stage take a third of a step's time, and know nothing that is particular to ImageNet.
DETECTION = (Phase(name="training", first_stage=2, frozen_batch_norm=True),)
# How many images a detector is shown by default, over all its epochs.
DETECTION_IMAGES = 2500
NOT_FOR_BOXES = ("mixup", "cutmix", "randaugment", "small_steps", "label_smoothing", "balance_classes", "head_start")
# Whoever sets one of these wants gradient descent, whatever it promises.
DESCENT_OPTIONS = RecipeOptions.model_fields.keys() - {"recipe", "flip", "balance_classes", "head_start"}
# What each name stood for in format version 1, which stored the name alone.
_VERSION_1: dict[str, dict[str, Any]] = {
    "fast": {"phases": ALL_AT_ONCE},
    "paper": {"phases": ALL_AT_ONCE, "padding": "mean", "mirroring": "random"},
    "finetune": {
        "phases": (
            HEAD,
            Phase(name="last stage", first_stage=-1, frozen_batch_norm=True, must_improve=True),
            Phase(name="all layers", frozen_batch_norm=True, rate_factor=0.3, must_improve=True, needs_promise=True),
        )
    },
}


class Recipe(Record):
    """The name is only a label. Training follows the other fields."""

    name: RecipeName
    phases: tuple[Phase, ...]
    optimizer: Literal["sgd", "muon", "adamw"]
    learning_rate: float
    # Under Muon, the rate of pretrained stages as a share of the head's. None where all layers are alike.
    backbone_rate: float | None = None
    weight_decay: float
    batch_size: int
    steps_per_epoch: int
    steps: int
    warmup_steps: int = 0
    # Epochs between two validations. The last epoch always has one.
    validate_every: int = 1
    # Steps at which the rate is cut tenfold. With None it falls linearly to zero.
    cuts: tuple[int, ...] | None = None
    crop: Literal["shift", "resized", "scale_jitter", "zoom"]
    # The most that a zoom enlarges or shrinks a picture.
    zoom: float = 1
    shift: int = 0
    # The least share of a picture that a resized crop keeps.
    min_area: float = USUAL_MIN_AREA
    padding: Literal["reflect", "mean"] = "reflect"
    flip: bool
    mirroring: Literal["alternating", "random"] = "alternating"
    label_smoothing: float = 0
    mixup: float = 0
    cutmix: float = 0
    randaugment: float = 0
    weight_averaging: float = 0
    balance_classes: bool = False
    small_steps: float = 0
    head_start: bool = False

    @model_validator(mode="before")
    @classmethod
    def _filled_in_by_name(cls, values: Any) -> Any:
        return _VERSION_1.get(values.get("name", ""), {}) | values if isinstance(values, dict) else values

    @property
    def epochs(self) -> int:
        return -(-self.steps // self.steps_per_epoch)

    def describe(self) -> str:
        return (
            f"{self.epochs} epoch{'s' * (self.epochs > 1)}, batch {self.batch_size}, {'' if self.flip else 'no '}flips"
        )

    @property
    def alters_pixels(self) -> bool:
        """Whether training does more to an image than crop and mirror it."""
        return bool(self.mixup or self.cutmix or self.randaugment or self.small_steps)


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
    small = side <= SMALL_IMAGE
    values: dict[str, Any]
    if name == "paper":
        values = {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 1e-4}
        values |= {"padding": "mean", "mirroring": "random"}
        values["batch_size"] = 128 if architecture.family == "cifar" else 256
    elif name == "fast":
        values = {"optimizer": "muon", "learning_rate": 0.08, "weight_decay": 0.04, "label_smoothing": 0.1}
        values["batch_size"] = 64 if small else 32
        if gpu:
            # As large as fills the cards, while an epoch keeps enough steps.
            full = (512 if small else 128) * devices
            values["batch_size"] = max(values["batch_size"], min(full, 2 ** int(math.log2(images / LEAST_STEPS))))
        values["head_start"] = True
    elif name == "detect":
        values = _detection(options, images, pretrained=kernel_scale > 0, gpu=gpu)
    else:
        values = {"optimizer": "adamw", "weight_decay": 0.01, "label_smoothing": 0.1, "balance_classes": True}
        # Kernels differ tenfold in scale between sets of weights, and Adam's steps don't adapt to that.
        values["learning_rate"] = float(f"{0.005 * kernel_scale:.2g}")
        values["batch_size"] = 32 if images < 20_000 else 64
        if options.given(RecipeOptions).keys() & DESCENT_OPTIONS:
            values["phases"] = tuple(phase.replace(needs_promise=False) for phase in FINE_TUNING)
    values = (
        {
            "name": name,
            "phases": usual_phases(name),
            "flip": flip,
            "crop": usual_crop(name, architecture, side, keep_whole),
        }
        | values
        | options.given(Recipe)
    )
    values["min_area"] = (
        WHOLE_MIN_AREA if keep_whole else FINE_TUNING_MIN_AREA if name == "finetune" else USUAL_MIN_AREA
    )

    values["batch_size"] = min(values["batch_size"], images)
    if options.batch_size is None or options.batch_size > images:
        values["batch_size"] = values["batch_size"] // devices * devices or min(devices, images)
    per_epoch = values["steps_per_epoch"] = images // values["batch_size"]
    if name == "paper":
        return Recipe.of(values | _paper_schedule(architecture, options.epochs, per_epoch) | {"shift": side // 8 or 1})
    epochs = (
        options.epochs or values.pop("epochs", None) or (3 if name == "finetune" else 30 if images < 10_000 else 15)
    )
    if name == "detect":
        values["validate_every"] = math.ceil(epochs / 4)
    # A short run never gets far enough to overfit, so it gains from seeing nearly the same image again.
    shift = 0 if epochs <= 3 else max(1, side // (32 if epochs <= 10 else 16 if epochs <= 40 else 8))
    steps = epochs * per_epoch
    return Recipe.of(values | {"steps": steps, "warmup_steps": min(steps // 10, 200), "shift": shift})


def _detection(options: RecipeOptions, images: int, *, pretrained: bool, gpu: bool) -> dict[str, Any]:
    for name in filter(partial(getattr, options), NOT_FOR_BOXES):
        raise UserError(f"--{name.replace('_', '-')} doesn't apply to a detector. Leave it out.")
    values = {"optimizer": "muon", "learning_rate": 0.03, "weight_decay": 0.04, "zoom": 1.3}
    values["batch_size"] = 16 if gpu and images >= 1000 else 8
    if options.epochs is None:
        values["epochs"] = min(100, max(6, round(DETECTION_IMAGES / images))) * (1 if pretrained else 3)
    if pretrained:
        values |= {"phases": DETECTION, "backbone_rate": 0.15}
    return values


def usual_phases(name: RecipeName) -> tuple[Phase, ...]:
    return FINE_TUNING if name == "finetune" else ALL_AT_ONCE


def usual_crop(name: RecipeName, architecture: Architecture, side: int, keep_whole: bool) -> str:
    if name == "detect":
        return "zoom"
    if side <= SMALL_IMAGE or (name == "paper" and architecture.family == "cifar"):
        return "shift"
    return "scale_jitter" if name == "paper" and not keep_whole else "resized"


def _paper_schedule(architecture: Architecture, epochs: int | None, per_epoch: int) -> dict[str, Any]:
    if architecture.family == "imagenet":
        steps = epochs * per_epoch if epochs else min(90 * per_epoch, 600_000)
        return {"steps": steps, "cuts": (steps // 3, 2 * steps // 3)}
    steps = epochs * per_epoch if epochs else 64_000
    warmup = min(400, steps // 4) if architecture.depth >= 110 else 0
    return {"steps": steps, "cuts": (steps // 2, 3 * steps // 4), "warmup_steps": warmup}
