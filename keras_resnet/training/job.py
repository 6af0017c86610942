"""From settings and data to a job with every default filled in."""

from dataclasses import dataclass
from functools import cached_property

import keras
import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE, NetworkOptions
from keras_resnet.config.defaults import DEPTH, PHOTO_PREPROCESSING, default_family
from keras_resnet.config.model import ModelRecord, transfer_head
from keras_resnet.config.preprocessing import IMAGENET, Preprocessing
from keras_resnet.config.recipe import resolve_recipe, usual_phases
from keras_resnet.config.settings import RecipeName, TrainSettings
from keras_resnet.config.stored import Plan
from keras_resnet.console import note, working
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.decoded import measure_normalisation
from keras_resnet.errors import UserError
from keras_resnet.models.pretrained.sources import has_imagenet_weights, weights_for
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.runs import is_run
from keras_resnet.runtime.devices import find_devices
from keras_resnet.runtime.gpus import find_gpus
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import TASKS, Task, task_of
from keras_resnet.training.initialization import apply_head_start
from keras_resnet.training.kept_head import KeptHead


@dataclass(frozen=True)
class Job:
    plan: Plan
    data: Dataset
    weights: Weights
    settings: TrainSettings
    callbacks: tuple[keras.callbacks.Callback, ...] = ()

    @cached_property
    def record(self) -> ModelRecord:
        """The record of the model to be trained."""
        network = self.plan.given(ModelRecord) | {"licence": self.weights.record.licence}
        return ModelRecord.of(network | {"task": self.data.task, "class_names": self.data.class_names})

    @cached_property
    def task(self) -> Task:
        return task_of(self.record)

    @property
    def metric(self) -> str:
        """The key of the score that ranks."""
        return self.plan.metric or self.task.metric

    @property
    def kept_head(self) -> KeptHead | None:
        return KeptHead.of(self.weights, self.data) if self.plan.carries_head else None

    def build(self, precision: str = "float32") -> keras.Model:
        """The network with random weights, which follow from the seed."""
        with own_random_state(self.plan.seed):
            return self.task.build(self.record, precision)

    @working("Building the network")
    def initial_model(self) -> keras.Model:
        model = self.build()
        if self.weights.source:
            fitted_anew = self.plan.recipe.phases[0].method == "probe"
            self.weights.load_into(model, head=same_classifier(self.weights, self.data) and not fitted_anew)
            if kept := self.kept_head:
                kept.load_into(model)
        elif self.plan.recipe.head_start:
            apply_head_start(model, self.plan, self.data.splits["train"])
        return model


def same_classifier(weights: Weights, data: Dataset) -> bool:
    return (weights.record.task, weights.record.class_names) == (data.task, data.class_names)


def starting_weights(settings: TrainSettings, data: Dataset, earlier: Plan | None = None) -> Weights:
    """Photos start from ImageNet and arrays from scratch. The record has the preprocessing that fits this data."""
    check_recipe(settings, data)
    if settings.metric:
        # A wrong name is refused before any image is decoded.
        ranking_metric(settings, data)
    name = settings.starting_weights(photos=data.photos)
    if name == "imagenet" and settings.depth is None and settings.stages is None:
        # A run that resumes keeps the network that was the default when it began.
        network = dict(TASKS[data.task].defaults.pretrained_network)
        network = {key: getattr(earlier.architecture, key) for key in network} if earlier else network
        candidate = settings.replace(**network | settings.given(NetworkOptions))
        settings = candidate if has_imagenet_weights(candidate) else settings
    if settings.depth is None and settings.stages is None and name in ("none", "imagenet"):
        large = data.is_large or (data.photos and settings.weights is None)
        settings = settings.replace(depth=DEPTH[default_family(settings, photos=data.photos, large=large)])
    if (
        settings.weights is None
        and settings.recipe is None
        and name == "imagenet"
        and not has_imagenet_weights(settings)
    ):
        note("This network has no pretrained weights, so it trains from scratch. That takes many more photos.")
        name = "none"
    if name != "none":
        with own_random_state(settings.seed):
            weights = weights_for(name, settings, TASKS[data.task].defaults.better_weights)
        usual = weights.record.preprocessing
        # ImageNet's photos have their subject in the middle. The user's need not.
        whole = not settings.resize and not is_run(name) and recipe_name(settings, weights, data) == "finetune"
        return weights.changed(
            preprocessing=_fitted_to(data, usual.replace(crop_fraction=None) if whole else usual, settings)
        )
    if settings.recipe == "finetune":
        raise UserError("The finetune recipe needs pretrained weights. Give --weights, or use the fast recipe.")
    preprocessing = _fitted_to(data, _scratch_preprocessing(settings, data), settings)
    architecture = settings.architecture(preprocessing.side)
    return Weights(ModelRecord(architecture=architecture, preprocessing=preprocessing, normalisation=IMAGENET))


def weights_for_any_network(settings: TrainSettings, data: Dataset) -> Weights:
    """For data that is prepared before its network is chosen: no tensors, and the recipe's usual preprocessing."""
    if settings.recipe == "detect":
        return starting_weights(settings.replace(weights="none"), data)
    if settings.recipe != "finetune":
        return starting_weights(settings, data)
    weights = starting_weights(settings.replace(recipe="fast"), data)
    usual = PHOTO_PREPROCESSING if data.photos else weights.record.preprocessing.replace(crop_fraction=None)
    return weights.changed(preprocessing=_fitted_to(data, usual, settings))


def check_recipe(settings: TrainSettings, data: Dataset) -> None:
    own = TASKS[data.task].defaults.recipe
    if own and settings.recipe not in (None, own):
        raise UserError(f"This data needs the {own} recipe. Leave out --recipe; --weights none trains from scratch.")
    if not own and settings.recipe == "detect":
        raise UserError(f"The detect recipe needs boxes, and {data.source} has none.")
    if own and settings.resize == "crop":
        raise UserError("A crop would hide objects from a detector. Give --resize pad or stretch.")


def ranking_metric(settings: TrainSettings, data: Dataset) -> str:
    labels = [split.labels for part, split in data.splits.items() if part != "test"]
    return TASKS[data.task].ranking_metric(settings.metric, np.concatenate([np.empty(0, object), *labels]))


def recipe_name(settings: TrainSettings, weights: Weights, data: Dataset) -> RecipeName:
    # A run that has grown, or a small net that goes on with its own classes, trains all its layers.
    continues = same_classifier(weights, data) and weights.record.architecture.family == "cifar"
    return (
        settings.recipe
        or TASKS[data.task].defaults.recipe
        or ("fast" if not weights.source or continues or weights.grown else "finetune")
    )


def make_job(weights: Weights, data: Dataset, settings: TrainSettings) -> Job:
    """`data` has been prepared, and its preprocessing is that of its cache."""
    record, train = weights.record, data.splits["train"]
    preprocessing = data.preprocessing or record.preprocessing
    name = recipe_name(settings, weights, data)
    same_features = data.carries_head or same_classifier(weights, data)
    head = {"head_stages": record.head_stages, "head_sqrt": record.head_sqrt} if same_features else {}
    if usual_phases(name)[0].method == "probe" and not data.carries_head:
        head |= transfer_head(record.architecture)
    plan = Plan(
        architecture=record.architecture,
        **head,  # type: ignore[arg-type]
        carries_head=data.carries_head,
        recipe=resolve_recipe(
            name,
            settings,
            record.architecture,
            images=len(train),
            side=preprocessing.side,
            flip=data.flip,
            keep_whole=data.keep_whole,
            kernel_scale=weights.kernel_scale if weights.source else 0,
            devices=find_devices().count,
            gpu=bool(find_gpus()),
        ),
        normalisation=record.normalisation if weights.source else measure_normalisation(train, preprocessing),
        preprocessing=preprocessing,
        weights=weights.source,
        seed=settings.seed,
        metric=ranking_metric(settings, data),
    )
    if settings.metric:
        phases = [phase.replace(judged_by_metric=phase.must_improve) for phase in plan.recipe.phases]
        plan = plan.replace(recipe=plan.recipe.replace(phases=phases))
    return Job(plan, data, weights, settings)


def _scratch_preprocessing(settings: TrainSettings, data: Dataset) -> Preprocessing:
    usual = 224 if settings.architecture().family == "imagenet" else SMALL_IMAGE
    if data.shape and settings.size is None and (not data.photos or max(data.shape[:2]) <= usual):
        return Preprocessing.of({"height": data.shape[0], "width": data.shape[1], "channels": data.channels})
    height, width = settings.height_and_width or (usual, usual)
    same_aspect = data.shape and data.shape[0] * width == data.shape[1] * height
    crop_fraction = 0.875 if max(height, width) > SMALL_IMAGE else None if same_aspect else 1
    return Preprocessing.of(
        {"height": height, "width": width, "channels": data.channels, "crop_fraction": crop_fraction}
    )


def _fitted_to(data: Dataset, usual: Preprocessing, settings: TrainSettings) -> Preprocessing:
    """The usual preprocessing at the size asked for, keeping whole pictures where a crop would lose much of them."""
    if "train" in data.splits:
        usual = TASKS[data.task].fields_for(data).get("preprocessing", usual)
    height, width = settings.height_and_width or (usual.height, usual.width)
    resize = settings.resize or usual.resize
    if settings.resize is None and resize == "crop" and data.is_elongated(height, width):
        resize = "stretch"
    return usual.replace(
        height=height,
        width=width,
        crop_fraction=(usual.crop_fraction or 1) if resize == "crop" else None,
        crop_covers="square" if height == width else "input",
        pad=resize == "pad",
    )
