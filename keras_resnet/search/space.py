"""The points of a search, each a distinct set of training settings."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from keras_resnet.config.architecture import family_of
from keras_resnet.config.defaults import PRETRAINED_SEARCH_DEPTHS, SEARCH_DEPTHS, default_family
from keras_resnet.config.recipe import usual_phases
from keras_resnet.config.search import DIMENSIONS, SearchSettings
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.stored import Plan
from keras_resnet.console import note
from keras_resnet.data.dataset import Dataset
from keras_resnet.errors import UserError
from keras_resnet.models.pretrained.sources import has_imagenet_weights, open_weights
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.tasks import TASKS
from keras_resnet.training.job import Job, make_job, recipe_name, starting_weights

MAX_POINTS = 5000


@dataclass(frozen=True)
class Point:
    """One combination of hyperparameter values. A trial trains it with one seed."""

    name: str
    # The name without learning rate and weight decay, which change neither size nor latency.
    network: str
    values: dict[str, Any]
    settings: TrainSettings

    @property
    def pretrained(self) -> bool:
        return self.settings.weights != "none"


@dataclass(frozen=True)
class Space:
    points: list[Point]
    # The data is prepared once, with the preprocessing of these weights.
    reference: Weights
    data: Dataset

    @property
    def score_key(self) -> str:
        return f"val_{TASKS[self.data.task].metric}"

    def point(self, name: str) -> Point:
        return next(point for point in self.points if point.name == name)

    def job(self, point: Point, repeat: int = 0, **changes: Any) -> Job:
        settings = point.settings.replace(seed=point.settings.seed + repeat, **changes)
        return make_job(starting_weights(settings, self.data), self.data, settings)


def make_space(settings: SearchSettings, data: Dataset) -> Space:
    if settings.val_fraction == 0 and "val" not in data.splits:
        raise UserError("A search chooses on validation data. Leave out --val-fraction 0.")
    points = _points(settings, data)
    pretrained = [point for point in points if point.pretrained]
    reference = starting_weights((pretrained or points)[0].settings, data)
    if settings.strategy == "halving" and len(usual_phases(recipe_name(settings, reference, data))) > 1:
        raise UserError("Halving needs one long schedule, and fine-tuning has none. Use the grid strategy.")
    return Space(points, replace(reference, tensors={}), data)


def _points(settings: SearchSettings, data: Dataset) -> list[Point]:
    weights = settings.starting_weights(photos=data.photos)
    family = default_family(settings, photos=data.photos, large=data.is_large)
    defaults: dict[str, tuple[Any, ...]] = {
        "depth": PRETRAINED_SEARCH_DEPTHS if (weights, family) == ("imagenet", "imagenet") else SEARCH_DEPTHS[family],
        "shortcut": ("A", "B", "C") if weights == "none" else ("B",),
    }
    if weights not in ("none", "imagenet"):
        defaults["shortcut"] = (open_weights(weights).record.architecture.shortcut,)
    if settings.stages or weights not in ("none", "imagenet"):
        del defaults["depth"]
    axes = {}
    for many, one in DIMENSIONS.items():
        single = getattr(settings, one)
        if values := getattr(settings, many) or (defaults.get(one) if single is None else (single,)):
            axes[one] = values
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise UserError(f"The search has {count} points, past the limit of {MAX_POINTS}. List fewer values.")

    shared = TrainSettings.of(settings.given(TrainSettings))
    if "depth" in axes:
        shared = shared.replace(family=settings.family or family_of(axes["depth"]))
    distinct: dict[Any, Point] = {}
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        own = shared.replace(**values, weights=weights)
        if weights == "imagenet" and not has_imagenet_weights(own):
            own = own.replace(weights="none", recipe=None if own.recipe == "finetune" else own.recipe)
        built = own.architecture().canonical() if own.depth or own.stages else (own.shortcut, own.width, own.version)
        point = Point(_name(values), _network_name(values), values, own)
        distinct.setdefault((built, own.learning_rate, own.weight_decay), point)
    if len(distinct) < count:
        note(f"{count - len(distinct)} of {count} points build the same network as another, and are tried once.")
    if weights == "imagenet" and (scratch := [point.name for point in distinct.values() if not point.pretrained]):
        note(f"There are no pretrained weights for {', '.join(scratch)}. These train from scratch, at a disadvantage.")
    return list(distinct.values())


def recorded_point(name: str, plan: Plan, settings: SearchSettings) -> Point:
    """The point that a trial's plan stands for, where the data is not at hand to make the space."""
    resolved = plan.as_settings()
    values = {
        one: resolved[one]
        for many, one in DIMENSIONS.items()
        if getattr(settings, many)
        or getattr(settings, one) is not None
        or _name({one: resolved[one]}) in name.split("-")
    }
    return Point(name, _network_name(values), values, TrainSettings(weights=resolved["weights"]))


def _network_name(values: dict[str, Any]) -> str:
    return _name({name: value for name, value in values.items() if name not in ("learning_rate", "weight_decay")})


def _name(values: dict[str, Any]) -> str:
    short = {"depth": "d", "width": "w", "learning_rate": "lr", "weight_decay": "wd"}
    return "-".join(f"{short.get(name, '')}{value}" for name, value in values.items())
