"""From settings and data to a job in which nothing is left to choose."""

from dataclasses import dataclass
from pathlib import Path

import keras

from keras_resnet.config.architecture import SMALL_IMAGE, Architecture
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import settle_recipe
from keras_resnet.config.settings import RecipeName, TrainSettings
from keras_resnet.config.stored import Plan
from keras_resnet.console import note
from keras_resnet.data.augmentation import JITTER
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.decoded import decode_once, measure_normalisation
from keras_resnet.data.splitting import for_training, without_copies
from keras_resnet.errors import UserError
from keras_resnet.models.network import build
from keras_resnet.pretrained.sources import has_imagenet_weights, weights_for
from keras_resnet.pretrained.weights import Weights

MAX_NOTES = 200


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
        return build(
            plan.architecture, plan.preprocessing.shape, classes, normalisation=plan.normalisation, precision=precision
        )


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
        how = _scratch_preprocessing(settings, data)
        return Network(settings.architecture(how.side), None, how, settings.recipe or "fast")
    keras.utils.set_random_seed(settings.seed)
    weights = weights_for(settings.weights, settings)
    how = weights.preprocessing
    if settings.size:
        how = how.but(height=settings.size, width=settings.size)
    # A run that has grown, or a small net that goes on with its own classes, trains all its layers.
    continues = weights.class_names == data.class_names and weights.architecture.family == "cifar"
    return Network(
        weights.architecture, weights, how, settings.recipe or ("fast" if continues or weights.grown else "finetune")
    )


def _scratch_preprocessing(settings: TrainSettings, data: Dataset) -> Preprocessing:
    usual = 224 if settings.architecture().family == "imagenet" else SMALL_IMAGE
    if data.shape and settings.size is None and (not data.photos or max(data.shape[:2]) <= usual):
        return Preprocessing(height=data.shape[0], width=data.shape[1], channels=1 if data.shape[2] == 1 else 3)
    side = settings.size or usual
    crop_fraction = 0.875 if side > SMALL_IMAGE else None if data.shape and data.shape[0] == data.shape[1] else 1
    channels = data.shape[2] if data.shape else 3
    return Preprocessing.of({"height": side, "width": side, "channels": channels, "crop_fraction": crop_fraction})


def prepare_data(
    data: Dataset, network: Network, settings: TrainSettings, cache: Path, *, ranks: bool = False
) -> Dataset:
    """Decode, name what is unusable or a copy, and split. `ranks` says that validation will rank trials."""
    how = network.preprocessing
    jitters = network.recipe == "paper" and network.architecture.family == "imagenet" and how.side > SMALL_IMAGE
    data = without_copies(decode_once(data, how, cache, round(how.side * JITTER[1]) if jitters else None))
    copies = data.copies()
    problems = [f"Left out {name}: {reason}" for name, reason in data.left_out.items()]
    for problem in problems[:MAX_NOTES] + copies[:10]:
        note(problem)
    if len(problems) > MAX_NOTES or copies:
        note(f"{len(problems)} images are left out, and {len(copies)} copies inflate the scores. run.json lists all.")
    return for_training(data, settings.seed, settings.val_fraction, settings.train_images, ranks=ranks)


def make_job(network: Network, data: Dataset, settings: TrainSettings) -> Job:
    how, weights, train = network.preprocessing, network.weights, data.splits["train"]
    plan = Plan(
        architecture=network.architecture,
        recipe=settle_recipe(
            network.recipe,
            settings,
            network.architecture,
            images=len(train),
            side=how.side,
            flip=data.flip,
            kernel_scale=weights.kernel_scale if weights else 0,
        ),
        normalisation=weights.normalisation if weights else measure_normalisation(train, how),
        preprocessing=how,
        weights=weights.source if weights else None,
        seed=settings.seed,
    )
    return Job(plan, data, weights, settings)
