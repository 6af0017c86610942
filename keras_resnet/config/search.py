"""What a user can ask of `tune`, and what a search keeps on disk."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from keras_resnet.config.architecture import Shortcut, Version, Width
from keras_resnet.config.record import AnyCase, CommaList, Record
from keras_resnet.config.settings import PathText, Size, TrainSettings
from keras_resnet.config.stored import Stored

# Each list of values to search, and the setting that it stands for.
DIMENSIONS = {
    "depths": "depth",
    "shortcuts": "shortcut",
    "widths": "width",
    "versions": "version",
    "weight_sets": "weights",
    "sizes": "size",
    "learning_rates": "learning_rate",
    "weight_decays": "weight_decay",
}
# Halving's rounds: the percentage of the schedule, and the share of all points that get that far.
HALVING_ROUNDS = ((25, 1), (50, 1 / 3), (100, 1 / 6))


class SearchSettings(TrainSettings):
    depths: Annotated[tuple[PositiveInt, ...], CommaList] = Field(
        default=(), description="depths to try (default: 20,32, or 18,34,50 with ImageNet weights, or 18,34 on boxes)"
    )
    shortcuts: Annotated[tuple[Shortcut, ...], CommaList] = Field(
        default=(), description="shortcuts to try (default: A,B,C, or B,D with ImageNet weights)"
    )
    widths: Annotated[tuple[Width, ...], CommaList] = Field(default=(), description="width factors to try")
    versions: Annotated[tuple[Version, ...], CommaList] = Field(
        default=(), description="versions to try, such as v1,v2"
    )
    weight_sets: Annotated[tuple[PathText, ...], CommaList] = Field(
        default=(), description="weights to try, such as imagenet,timm/resnext50_32x4d.a1h_in1k"
    )
    sizes: Annotated[tuple[Size, ...], CommaList] = Field(default=(), description="input sizes to try, such as 160,224")
    learning_rates: Annotated[tuple[PositiveFloat, ...], CommaList] = Field(
        default=(), description="learning rates to try"
    )
    weight_decays: Annotated[tuple[NonNegativeFloat, ...], CommaList] = Field(
        default=(), description="weight decays to try"
    )
    strategy: Annotated[Literal["grid", "random", "bayesian", "halving"], AnyCase] = Field(
        default="grid", description="grid, random, bayesian or halving"
    )
    max_trials: PositiveInt | None = Field(
        default=None, description="points to try (default: all, or 10 if random or bayesian)"
    )
    max_params: PositiveFloat | None = Field(default=None, description="rule out networks with more parameters")
    max_latency_ms: PositiveFloat | None = Field(default=None, description="rule out networks that serve more slowly")
    repeats: PositiveInt = Field(default=1, description="seeds on which each finalist is trained")
    finalists: PositiveInt = Field(default=3, description="how many of the best points are repeated")
    final_epochs: PositiveInt | None = Field(default=None, description="train the winner afresh for this many epochs")
    time_budget: PositiveFloat | None = Field(default=None, description="minutes after which all trials stop")
    workers: PositiveInt = Field(
        default=1, le=64, description="trials at a time, on a GPU each where there are several"
    )
    export: PathText | None = Field(default=None, description="export the winner under this BASE")

    @model_validator(mode="before")
    @classmethod
    def _several_weights(cls, values: Any) -> Any:
        """A list given as `weights` means `weight_sets`."""
        weights = values.get("weights") if isinstance(values, dict) else None
        listed = isinstance(weights, str) and "," in weights and not Path(weights).expanduser().exists()
        if listed or isinstance(weights, list | tuple):
            return values | {"weights": None, "weight_sets": weights}
        return values

    def identity(self) -> dict[str, Any]:
        """What must stay the same for the search to resume."""
        free = {"time_budget", "workers", "export", "checkpoint_seconds", "precision", "xla"}
        # Older searches have neither of these lists.
        free |= {name for name in ("weight_sets", "sizes") if not getattr(self, name)}
        return self.model_dump(mode="json", exclude=free)


class Outcome(Stored):
    """What a child process leaves on disk. A failure has only these fields."""

    failure: str | None = None
    # The failure may be the machine's, such as a lack of memory, so a search that resumes tries again.
    transient: bool = False


class Cost(Outcome):
    """A network's size and speed, measured before any training."""

    parameters: int | None = None
    multiply_adds: int | None = None
    latency_ms: float | None = None
    # For training it, in a dry run. Up to format version 3 this was the time of one step, and no search kept any.
    estimated_seconds: float | None = Field(
        default=None, validation_alias=AliasChoices("estimated_seconds", "step_seconds")
    )


class Resampled(Record):
    """A score on some images, on each of a fixed set of bootstrap samples of their groups, and on what each omits."""

    score: float
    # As the metric's: -1 where lower is better.
    sign: int = 1
    drawn: list[float]
    left_out: list[float]
    # Up to format version 3, each image counted as a group.
    groups: int | None = None
    # What each group adds to the score, if that is a sum.
    credits: list[float] = []


class TrialResult(Outcome):
    """How a trial ended, at one percentage of its schedule."""

    # The validation score that ranks. Format version 1 had only accuracy, and no interval.
    val_score: float = Field(default=0, validation_alias=AliasChoices("val_score", "val_top1"))
    val_interval: tuple[float, float] | None = None
    # The other validation scores, with their intervals.
    scores: dict[str, Any] = {}
    # A detector has none.
    val_loss: float | None = 0
    steps: int = 0
    train_seconds: float = 0
    # A 1 (right) or 0 (wrong) for each validation image, so that two trials can be compared image by image.
    hits: str = ""
    # Whether the training images were scored too, each by a head that was fitted without it. They follow in `hits`.
    out_of_fold: bool = False
    # What is compared, by the number of images: all that were scored, and the held-out ones alone.
    # Up to format version 3, a trial that accuracy ranked had only its `hits`.
    resampled: dict[int, Resampled] = {}


class SearchRecord(Stored):
    # "choosing": the trials are over, and the winner's training is being finished.
    status: Literal["running", "choosing", "finished"] = "running"
    settings: dict[str, Any]
    data: dict[str, Any]
    # The shortcuts that ImageNet weights are searched over by default. Up to format version 2 there was one.
    pretrained_shortcuts: tuple[str, ...] = ("B",)
    # The key of the score that ranks. Up to format version 3 it was the task's usual one, and tests counted images.
    metric: str | None = None
    # Seconds since 1970 at which trials stop.
    deadline: float | None = None
    result: dict[str, Any] | None = None
    versions: dict[str, str]
