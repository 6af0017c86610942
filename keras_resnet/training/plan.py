"""From settings and data to the one plan of a run, with every default filled in."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE, NetworkOptions
from keras_resnet.config.model import ModelRecord, transfer_head
from keras_resnet.config.preprocessing import IMAGENET, Preprocessing
from keras_resnet.config.recipe import HEAD, PRESETS, Preset, Recipe, resolve_recipe
from keras_resnet.config.settings import DEPTH, PHOTO_PREPROCESSING, TrainSettings, default_family
from keras_resnet.config.stored import Plan
from keras_resnet.console import note, working
from keras_resnet.data.dataset import Dataset, digest
from keras_resnet.data.statistics import measure_normalisation
from keras_resnet.errors import UserError
from keras_resnet.files import replacing
from keras_resnet.models.network import build
from keras_resnet.models.pretrained.sources import has_imagenet_weights, open_weights, weights_for
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.runs import Run, is_run
from keras_resnet.runtime.devices import find_devices
from keras_resnet.runtime.hardware import find_gpus
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.tasks import TASKS, ImageLabels, ImageLevel, Task, require, task_of
from keras_resnet.training.initialization import CarriedHead, initialise_from_data, same_classifier

# These blend or weigh an image's classes.
LABEL_OPTIONS = ("mixup", "cutmix", "label_smoothing", "balance_classes")


@dataclass(frozen=True)
class Job:
    """A plan, with the data and the starting weights that it was made for. `settings` are what the user gave."""

    plan: Plan
    data: Dataset
    weights: Weights
    settings: TrainSettings

    @cached_property
    def task(self) -> Task:
        return task_of(self.plan.model)

    @property
    def metric(self) -> str:
        """The key of the score that ranks."""
        return self.plan.metric or self.task.metric

    @property
    def carried_head(self) -> CarriedHead | None:
        return CarriedHead.of(self.weights, self.data) if self.plan.carries_head else None

    @property
    def continues_head(self) -> bool:
        """Whether the whole head of the starting weights trains on."""
        return same_classifier(self.weights, self.data) and not self.plan.recipe.fits_head

    def build(self, precision: str = "float32") -> keras.Model:
        """The network with random weights, which follow from the seed."""
        with own_random_state(self.plan.seed):
            return self.task.build(self.plan.model, precision)

    @working("Building the network")
    def initial_model(self) -> keras.Model:
        model = self.build()
        if self.weights.source:
            self.weights.load_into(model, head=self.continues_head)
            if carried := self.carried_head:
                carried.load_into(model)
        elif self.plan.recipe.head_start:
            initialise_from_data(model, self.plan.model, self.data.splits["train"])
        return model


def make_job(weights: Weights, data: Dataset, settings: TrainSettings, metric: str | None = None) -> Job:
    """`data` has been prepared, and its preprocessing is that of its cache. A search gives its own `metric`."""
    start, preset = weights.record, preset_for(settings, weights, data)
    preprocessing = data.preprocessing or start.preprocessing
    fields = TASKS[data.task].fields_for(data)
    if data.carries_head or (same_classifier(weights, data) and not preset.fits_head):
        # A head that is kept must read the same features as before, and answer in the same units.
        fields = {name: getattr(start, name) for name in (*fields, "head_stages", "head_sqrt")}
    elif preset.fits_head:
        fields |= transfer_head(start.architecture)
    normalisation = (
        start.normalisation if weights.source else measure_normalisation(data.splits["train"], preprocessing)
    )
    fields |= {"architecture": start.architecture, "licence": start.licence, "normalisation": normalisation}
    model = ModelRecord.of(
        fields | {"task": data.task, "class_names": data.class_names, "preprocessing": preprocessing}
    )
    plan = Plan(
        model=model,
        recipe=_recipe(preset, model, weights, data, settings),
        weights=weights.source,
        carries_head=data.carries_head,
        seed=settings.seed,
        metric=metric or ranking_metric(settings, data),
    )
    return Job(plan, data, weights, settings)


def _recipe(preset: Preset, model: ModelRecord, weights: Weights, data: Dataset, settings: TrainSettings) -> Recipe:
    recipe = resolve_recipe(
        preset.name,
        settings,
        model.architecture,
        images=len(data.splits["train"]),
        side=model.preprocessing.side,
        flip=data.flip,
        keep_whole=data.keep_whole,
        kernel_scale=weights.kernel_scale if weights.source else 0,
        devices=find_devices().count,
        gpu=bool(find_gpus()),
    )
    if not issubclass(TASKS[data.task], ImageLabels):
        recipe = recipe.replace(**dict.fromkeys(LABEL_OPTIONS, 0))
    if not data.splits["train"].target_type.survives_crop:
        recipe = recipe.replace(crop="shift", shift=0)
    if settings.metric:
        recipe = recipe.replace(phases=[phase.replace(judged_by_metric=phase.must_improve) for phase in recipe.phases])
    return recipe


def preset_for(settings: TrainSettings, weights: Weights, data: Dataset) -> Preset:
    # A run that has grown, or a small net that goes on with its own classes, trains all its layers.
    continues = same_classifier(weights, data) and weights.record.architecture.family == "cifar"
    fine_tunes = settings.epochs == 0 or (weights.source and not continues and not weights.grown)
    preset = PRESETS[settings.recipe or TASKS[data.task].defaults.recipe or ("finetune" if fine_tunes else "fast")]
    return preset._replace(phases=(HEAD,)) if settings.epochs == 0 else preset


def ranking_metric(settings: TrainSettings, data: Dataset) -> str:
    labels = [split.labels for part, split in data.splits.items() if part != "test"]
    return TASKS[data.task].ranking_metric(settings.metric, np.concatenate([np.empty(0, object), *labels]))


def _check(settings: TrainSettings, data: Dataset) -> None:
    """Refuse what doesn't suit the task, before any image is decoded."""
    task, own = TASKS[data.task], TASKS[data.task].defaults.recipe
    if own and settings.recipe not in (None, own):
        raise UserError(f"This data needs the {own} recipe. Leave out --recipe; --weights none trains from scratch.")
    for other in TASKS.values():
        if settings.recipe and settings.recipe == other.defaults.recipe != own:
            raise UserError(f"The {settings.recipe} recipe is for a model that {other.purpose}. Leave out --recipe.")
    if settings.epochs == 0:
        require(task, ImageLevel, "--epochs 0, which fits the head alone,")
    if settings.resize == "crop" and not issubclass(task, ImageLevel):
        raise UserError(f"A crop would hide objects from a model that {task.purpose}. Give --resize pad or stretch.")
    for name in (*(() if issubclass(task, ImageLabels) else LABEL_OPTIONS), *(PRESETS[own].refused if own else ())):
        if getattr(settings, name):
            raise UserError(f"--{name.replace('_', '-')} doesn't apply to a model that {task.purpose}. Leave it out.")
    if settings.metric:
        ranking_metric(settings, data)


def starting_weights(settings: TrainSettings, data: Dataset, earlier: Run | None = None) -> Weights:
    """Photos start from ImageNet and arrays from scratch. The record has the preprocessing that fits this data."""
    _check(settings, data)
    name = settings.starting_weights(photos=data.photos)
    if settings.depth is None and settings.stages is None and name in ("none", "imagenet"):
        settings = _with_default_network(settings, name, data, earlier)
    if name == "imagenet" and not (settings.weights or settings.recipe or has_imagenet_weights(settings)):
        note("This network has no pretrained weights, so it trains from scratch. That takes many more photos.")
        name = "none"
    if name == "none":
        if settings.recipe and PRESETS[settings.recipe].fits_head:
            raise UserError(f"The {settings.recipe} recipe needs pretrained weights. Give --weights, or --recipe fast.")
        return _random_weights(settings, data, _scratch_preprocessing(settings, data))
    with own_random_state(settings.seed):
        weights = weights_for(name, settings, TASKS[data.task].defaults.better_weights)
    usual = weights.record.preprocessing
    if not settings.resize and not is_run(name) and preset_for(settings, weights, data).fits_head:
        # ImageNet's photos have their subject in the middle. The user's need not.
        usual = usual.replace(crop_fraction=None)
    return weights.changed(preprocessing=_fitted_to(data, usual, settings))


def weights_for_any_network(settings: TrainSettings, data: Dataset, preset: Preset) -> Weights:
    """For data that is prepared before its network is chosen: no tensors, and the recipe's usual preprocessing."""
    _check(settings, data)
    settings = _with_default_network(settings.replace(recipe="fast"), "none", data)
    usual = _scratch_preprocessing(settings, data)
    if preset.fits_head:
        usual = PHOTO_PREPROCESSING if data.photos else usual.replace(crop_fraction=None)
    return _random_weights(settings, data, usual)


def _with_default_network(
    settings: TrainSettings, weights: str, data: Dataset, earlier: Run | None = None
) -> TrainSettings:
    if weights == "imagenet":
        network = dict(TASKS[data.task].defaults.pretrained_network)
        if earlier:
            # A run that resumes keeps the network that was the default when it began.
            network = {key: getattr(earlier.record.settings.architecture, key) for key in network}
        if has_imagenet_weights(candidate := settings.replace(**network | settings.given(NetworkOptions))):
            return candidate
    large = data.is_large or (data.photos and settings.weights is None)
    return settings.replace(depth=DEPTH[default_family(settings, photos=data.photos, large=large)])


def _random_weights(settings: TrainSettings, data: Dataset, usual: Preprocessing) -> Weights:
    preprocessing = _fitted_to(data, usual, settings)
    architecture = settings.architecture(preprocessing.side)
    return Weights(ModelRecord(architecture=architecture, preprocessing=preprocessing, normalisation=IMAGENET))


def _scratch_preprocessing(settings: TrainSettings, data: Dataset) -> Preprocessing:
    usual = 224 if settings.architecture().family == "imagenet" else SMALL_IMAGE
    if data.shape and settings.size is None and (not data.photos or max(data.shape[:2]) <= usual):
        return Preprocessing(height=data.shape[0], width=data.shape[1], channels=data.channels)
    height, width = settings.height_and_width or (usual, usual)
    same_aspect = data.shape and data.shape[0] * width == data.shape[1] * height
    crop_fraction = 0.875 if max(height, width) > SMALL_IMAGE else None if same_aspect else 1
    return Preprocessing(height=height, width=width, channels=data.channels, crop_fraction=crop_fraction)


def _fitted_to(data: Dataset, usual: Preprocessing, settings: TrainSettings) -> Preprocessing:
    """The usual preprocessing at the size asked for, keeping whole pictures where a crop would lose what matters."""
    if "train" in data.splits:
        usual = TASKS[data.task].fields_for(data).get("preprocessing", usual)
    height, width = settings.height_and_width or (usual.height, usual.width)
    whole = data.needs_whole_pictures(height, width)
    resize = settings.resize or ("stretch" if usual.resize == "crop" and whole else usual.resize)
    return usual.replace(
        height=height,
        width=width,
        crop_fraction=(usual.crop_fraction or 1) if resize == "crop" else None,
        crop_covers="square" if height == width else "input",
        pad=resize == "pad",
    )


def with_weights_on_disk(settings: Mapping[str, Any], out: str | os.PathLike[str]) -> Mapping[str, Any]:
    """Trials and a resumed job open their weights by name, so a model's are saved beside `out`, named by content."""
    if not isinstance(model := settings.get("weights"), keras.Model):
        return settings
    weights = open_weights(model)
    content = b"".join(tensor.tobytes() for layer in weights.tensors.values() for tensor in layer)
    name = f"weights-{digest(weights.record.model_dump_json().encode() + content)[:12]}.keras"
    path = Path(out).expanduser().resolve().with_name(name)
    if not path.is_file():
        network = task_of(weights.record).build(weights.record) if weights.record.class_names else build(weights.record)
        weights.load_into(network, head=True)
        with replacing(path) as scratch:
            network.save(scratch)
        note(f"The starting weights are saved as {path}.")
    return {**settings, "weights": str(path)}
