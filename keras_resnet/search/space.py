"""The points of a search, each a distinct set of training settings."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from keras_resnet.config.architecture import family_of
from keras_resnet.config.recipe import PRESETS
from keras_resnet.config.search import DIMENSIONS, SearchSettings
from keras_resnet.config.settings import PRETRAINED_SEARCH_SHORTCUTS, SEARCH_DEPTHS, TrainSettings, default_family
from keras_resnet.config.stored import Plan
from keras_resnet.console import note
from keras_resnet.data.dataset import Dataset
from keras_resnet.errors import UserError
from keras_resnet.models.pretrained.sources import has_imagenet_weights, imagenet_name, open_weights
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.runs import Run, is_run
from keras_resnet.tasks import TASKS
from keras_resnet.training.dataset import prepare_data
from keras_resnet.training.plan import Job, make_job, preset_for, ranking_metric, starting_weights

MAX_POINTS = 5000
# The folder of a search that holds its trials' runs.
TRIALS = "trials"
# These leave the network to the other settings. All other weights bring their own.
GENERIC_WEIGHTS = ("none", "imagenet")
# The weights and the size, where those are searched: what decides how the images are decoded.
View = tuple[Any, Any]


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

    @property
    def view(self) -> View:
        return self.values.get("weights"), self.values.get("size")


@dataclass(frozen=True)
class Space:
    points: list[Point]
    # Each view's data is prepared once, with the preprocessing of these weights.
    references: dict[View, Weights]
    # All views have its images and splits.
    data: Dataset
    prepared: dict[View, Dataset] = field(default_factory=dict)
    # The key of the score that ranks. As in the search's record, it is None before format version 4.
    metric: str | None = None

    def point(self, name: str) -> Point:
        return next(point for point in self.points if point.name == name)

    def job(self, point: Point, repeat: int = 0, **changes: Any) -> Job:
        settings = point.settings.replace(seed=point.settings.seed + repeat, **changes)
        data = self.prepared.get(point.view, self.data)
        return make_job(starting_weights(settings, data), data, settings, self.metric or TASKS[data.task].metric)

    def with_prepared_data(self, settings: SearchSettings, folder: Path, cache: Path) -> "Space":
        """Decode and split the data once for each size and preprocessing."""
        decoded: dict[Any, Dataset] = {}
        prepared = {}
        for view, weights in self.references.items():
            # A run's own training images are never validated on, so its weights can change the split.
            parent = weights.source if weights.source and is_run(weights.source) else None
            key = weights.record.preprocessing, preset_for(settings, weights, self.data), parent
            if key not in decoded:
                # A search that resumes keeps the preprocessing that one of these same trials recorded.
                trials = [folder / TRIALS / point.name for point in self.points if point.view == view]
                earlier = next(filter(None, map(Run.begun, trials if len(self.references) > 1 else [folder])), None)
                own_cache = cache / str(len(decoded))
                decoded[key] = prepare_data(self.data, weights, settings, own_cache, earlier, ranks=True)
            prepared[view] = decoded[key]
        if len({data.record().fingerprint for data in decoded.values()}) > 1:
            raise UserError(
                "These weights can't share one validation split, as a run among them has trained on some of the "
                "images. Give DATA a val folder that none of them has seen, or search them one at a time."
            )
        return replace(self, data=next(iter(decoded.values())), prepared=prepared)


def make_space(
    settings: SearchSettings, data: Dataset, shortcuts: Sequence[str] = PRETRAINED_SEARCH_SHORTCUTS
) -> Space:
    """`shortcuts` are those that ImageNet weights are searched over by default."""
    if settings.val_fraction == 0 and "val" not in data.splits:
        raise UserError("A search chooses on validation data. Leave out --val-fraction 0.")
    points, references = _points(settings, data, shortcuts), {}
    for point in sorted(points, key=lambda point: not point.pretrained):
        if point.view not in references:
            references[point.view] = replace(starting_weights(point.settings, data), tensors={})
    if settings.strategy == "halving" and any(
        preset_for(settings, each, data).fits_head for each in references.values()
    ):
        raise UserError("Halving needs one long schedule, and fine-tuning has none. Use the grid strategy.")
    return Space(points, references, data, metric=ranking_metric(settings, data))


def _points(settings: SearchSettings, data: Dataset, shortcuts: Sequence[str]) -> list[Point]:
    each_set = [settings.replace(weights=weights) for weights in settings.weight_sets] or [settings]
    grids = [(each, _axes(each, data, shortcuts)) for each in each_set]
    if (count := sum(math.prod(map(len, axes.values())) for _, axes in grids)) > MAX_POINTS:
        raise UserError(f"The search has {count} points, past the limit of {MAX_POINTS}. List fewer values.")
    generic = any(each.starting_weights(photos=data.photos) in GENERIC_WEIGHTS for each in each_set)
    if settings.weight_sets and not generic and (settings.depths or settings.shortcuts):
        raise UserError("These weights bring their own depth and shortcut. Add imagenet to them, or leave those out.")

    listed = [point for each, axes in grids for point in _combinations(each, axes, data)]
    distinct: dict[Any, Point] = {}
    for point in listed:
        own = point.settings
        distinct.setdefault((_network(own), own.size, own.learning_rate, own.weight_decay), point)
    if repeated := len(listed) - len(distinct):
        note(f"{repeated} of {len(listed)} points build the same network as another, and are tried once.")
    wanted = settings.starting_weights(photos=data.photos)
    scratch = [p.name for p in distinct.values() if not p.pretrained and p.values.get("weights", wanted) == "imagenet"]
    if scratch:
        note(f"There are no pretrained weights for {', '.join(scratch)}. These train from scratch, at a disadvantage.")
    return list(distinct.values())


def _network(settings: TrainSettings) -> tuple[Any, ...]:
    """Equal for two points that start from the same network with the same weights."""
    if settings.weights == "imagenet":
        return (imagenet_name(settings),)
    if settings.depth or settings.stages:
        return settings.weights, settings.architecture().canonical()
    return settings.weights, *filter(None, (settings.shortcut, settings.width, settings.version))


def _axes(settings: SearchSettings, data: Dataset, shortcuts: Sequence[str]) -> dict[str, Sequence[Any]]:
    """The values of each dimension, for one set of weights."""
    weights = settings.starting_weights(photos=data.photos)
    family = default_family(settings, photos=data.photos, large=data.is_large)
    defaults: dict[str, Sequence[Any]] = {
        "depth": TASKS[data.task].defaults.search_depths if weights == family == "imagenet" else SEARCH_DEPTHS[family],
        "shortcut": ("A", "B", "C") if weights == "none" else shortcuts,
    }
    if settings.stages:
        del defaults["depth"]
    fixed: dict[str, Sequence[Any]] = {"weights": [weights] * bool(settings.weight_sets), "size": _sizes(settings)}
    if weights not in GENERIC_WEIGHTS:
        own = open_weights(weights).record.architecture
        defaults = {"shortcut": (own.shortcut,)}
        if settings.weight_sets:
            fixed |= {"depth": (own.depth,), "shortcut": (own.shortcut,)}
    axes = {}
    for many, one in DIMENSIONS.items():
        single = getattr(settings, one)
        if values := fixed.get(one, getattr(settings, many) or (defaults.get(one) if single is None else (single,))):
            axes[one] = values
    return axes


def _sizes(settings: SearchSettings) -> list[Any]:
    """All numbers or all text, as a Keras Tuner `Choice` needs."""
    if all(isinstance(size, int) for size in settings.sizes):
        return list(settings.sizes)
    return ["{}x{}".format(*((size, size) if isinstance(size, int) else size)) for size in settings.sizes]


def _combinations(settings: SearchSettings, axes: dict[str, Sequence[Any]], data: Dataset) -> Iterator[Point]:
    weights = settings.starting_weights(photos=data.photos)
    shared = TrainSettings.of(settings.given(TrainSettings) | {"weights": weights})
    # Weights in a list only show their depth and shortcut. A run's stages may have no depth of the usual kind.
    shown = ("depth", "shortcut") if settings.weight_sets and weights not in GENERIC_WEIGHTS else ()
    if shown:
        shared = shared.replace(depth=None, stages=None, shortcut=None)
    elif "depth" in axes:
        shared = shared.replace(family=settings.family or family_of(axes["depth"]))
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        own = shared.replace(**{name: value for name, value in values.items() if name not in shown})
        if weights == "imagenet" and not has_imagenet_weights(own):
            # The default shortcuts after the first are there for their weights alone.
            if not (settings.shortcuts or settings.shortcut) and own.shortcut != axes["shortcut"][0]:
                continue
            own = own.replace(
                weights="none", recipe=None if own.recipe and PRESETS[own.recipe].fits_head else own.recipe
            )
        yield Point(_name(values), _network_name(values), values, own)


def recorded_point(name: str, plan: Plan, settings: SearchSettings) -> Point:
    """The point that a trial's name and plan stand for, where the data is not at hand to make the space."""
    resolved, values = plan.as_settings(), {}
    for many, one in DIMENSIONS.items():
        listed = _sizes(settings) if one == "size" else getattr(settings, many)
        for value in (*listed, resolved[one]) if listed or one not in ("weights", "size") else ():
            if f"-{_name({one: value})}-" in f"-{name}-":
                values[one] = value
                break
    return Point(name, _network_name(values), values, TrainSettings(weights=resolved["weights"]))


def _network_name(values: dict[str, Any]) -> str:
    return _name({name: value for name, value in values.items() if name not in ("learning_rate", "weight_decay")})


def _name(values: dict[str, Any]) -> str:
    short = {"depth": "d", "width": "w", "size": "s", "learning_rate": "lr", "weight_decay": "wd"}
    return "-".join(
        _weights_label(value) if name == "weights" else f"{short.get(name, '')}{value}"
        for name, value in values.items()
    )


def _weights_label(weights: str) -> str:
    """Safe in a file name, and different for different weights."""
    if re.fullmatch(r"none|imagenet|timm/[\w.]{1,60}", weights, re.ASCII):
        return "scratch" if weights == "none" else weights.removeprefix("timm/")
    last = re.sub(r"[^A-Za-z0-9.]+", "_", weights.rstrip("/").rpartition("/")[2])[:30]
    return f"{last}.{hashlib.sha256(ascii(weights).encode()).hexdigest()[:6]}"
