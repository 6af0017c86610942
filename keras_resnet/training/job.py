"""From settings and data to a job in which nothing is left to choose."""

from dataclasses import dataclass

import keras

from keras_resnet.config.architecture import SMALL_IMAGE, Architecture
from keras_resnet.config.model import ModelRecord
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import settle_recipe
from keras_resnet.config.settings import RecipeName, TrainSettings
from keras_resnet.config.stored import Plan
from keras_resnet.console import note
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.decoded import measure_normalisation
from keras_resnet.errors import UserError
from keras_resnet.models.network import build
from keras_resnet.pretrained.sources import has_imagenet_weights, weights_for
from keras_resnet.pretrained.weights import Weights


@dataclass(frozen=True)
class Network:
    """The choices that come before any photo is decoded."""

    architecture: Architecture
    weights: Weights | None
    preprocessing: Preprocessing
    recipe: RecipeName


@dataclass(frozen=True)
class Job:
    plan: Plan
    data: Dataset
    weights: Weights | None
    settings: TrainSettings

    def build(self, precision: str = "float32") -> keras.Model:
        plan, classes = self.plan, len(self.data.class_names)
        record = ModelRecord(
            architecture=plan.architecture,
            class_names=self.data.class_names,
            preprocessing=plan.preprocessing,
            licence=self.weights.licence if self.weights else None,
        )
        options = {"normalisation": plan.normalisation, "precision": precision, "record": record}
        return build(plan.architecture, plan.preprocessing.shape, classes, **options)  # type: ignore[arg-type]


def with_defaults(settings: TrainSettings, data: Dataset) -> TrainSettings:
    """Photos start from ImageNet's ResNet-18, and arrays from a fresh ResNet-20."""
    weights = settings.starting_weights(photos=data.photos)
    if settings.depth is None and settings.stages is None and weights in ("none", "imagenet"):
        like_imagenet = data.is_large or weights == "imagenet" or (data.photos and settings.weights is None)
        family = settings.family or ("imagenet" if like_imagenet else "cifar")
        settings = settings.but(depth=18 if family == "imagenet" else 20)
    by_default = settings.weights is None and settings.recipe is None
    if by_default and weights == "imagenet" and not has_imagenet_weights(settings):
        note("This network has no pretrained weights, so it trains from scratch. That takes many more photos.")
        weights = "none"
    return settings.but(weights=weights)


def choose_network(settings: TrainSettings, data: Dataset) -> Network:
    settings = with_defaults(settings, data)
    if settings.weights is None or settings.weights == "none":
        if settings.recipe == "finetune":
            raise UserError("The finetune recipe needs pretrained weights. Give --weights, or use the fast recipe.")
        how = _fitted_to(data, _scratch_preprocessing(settings, data), settings)
        return Network(settings.architecture(how.side), None, how, settings.recipe or "fast")
    keras.utils.set_random_seed(settings.seed)
    weights = weights_for(settings.weights, settings)
    how = _fitted_to(data, weights.preprocessing, settings)
    # A run that has grown, or a small net that goes on with its own classes, trains all its layers.
    continues = weights.class_names == data.class_names and weights.architecture.family == "cifar"
    return Network(
        weights.architecture, weights, how, settings.recipe or ("fast" if continues or weights.grown else "finetune")
    )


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
    height, width = settings.height_and_width or (usual.height, usual.width)
    resize = settings.resize or usual.resize
    if settings.resize is None and resize == "crop" and data.is_elongated(height, width):
        resize = "stretch"
    return usual.but(
        height=height,
        width=width,
        crop_fraction=(usual.crop_fraction or 1) if resize == "crop" else None,
        crop_covers="square" if height == width else "input",
        pad=resize == "pad",
    )


def make_job(network: Network, data: Dataset, settings: TrainSettings) -> Job:
    how, weights, train = data.preprocessing or network.preprocessing, network.weights, data.splits["train"]
    plan = Plan(
        architecture=network.architecture,
        recipe=settle_recipe(
            network.recipe,
            settings,
            network.architecture,
            images=len(train),
            side=how.side,
            flip=data.flip,
            keep_whole=data.keep_whole,
            kernel_scale=weights.kernel_scale if weights else 0,
        ),
        normalisation=weights.normalisation if weights else measure_normalisation(train, how),
        preprocessing=how,
        weights=weights.source if weights else None,
        seed=settings.seed,
    )
    return Job(plan, data, weights, settings)
