"""Residual networks on Keras 3: build, train, search and export."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

import wrapt as _wrapt

__version__ = "0.4.0"

# Saved models need our layers, losses and optimizers registered, but `--help` must not wait for Keras.
_REGISTERING = ("models.layers", "models.heads", "models.losses", "runtime.precision", "training.optimizers")
_wrapt.register_post_import_hook(lambda _: [_import_module(f"{__name__}.{name}") for name in _REGISTERING], "keras")

_MODULES = {
    "builders": (
        "Backbone",
        "Detector",
        "ResNet",
        "ResNet18",
        "ResNet34",
        "ResNet50",
        "ResNet101",
        "ResNet152",
        "detection_split",
    ),
    "errors": ("UserError",),
    "inference.evaluate": ("evaluate",),
    "inference.load": ("load",),
    "models.losses": ("DetectionLoss", "MaskedBinaryCrossentropy"),
    "runtime.precision": ("loss_scaled",),
    "search.compare": ("compare",),
    "search.hypermodel": ("ResNetHyperModel",),
    "search.tune": ("tune",),
    "search.tuner": ("load_tuner",),
    "serving.export": ("export",),
    "studies.prune": ("prune",),
    "training.dataset": ("dataset",),
    "training.own_fit": ("FineTuning", "fit_head", "freeze", "optimizer", "schedule"),
    "training.report": ("Report",),
    "training.review": ("review",),
    "training.train": ("train",),
}

if TYPE_CHECKING:
    from keras_resnet.builders import Backbone as Backbone
    from keras_resnet.builders import Detector as Detector
    from keras_resnet.builders import ResNet as ResNet
    from keras_resnet.builders import ResNet18 as ResNet18
    from keras_resnet.builders import ResNet34 as ResNet34
    from keras_resnet.builders import ResNet50 as ResNet50
    from keras_resnet.builders import ResNet101 as ResNet101
    from keras_resnet.builders import ResNet152 as ResNet152
    from keras_resnet.builders import detection_split as detection_split
    from keras_resnet.errors import UserError as UserError
    from keras_resnet.inference.evaluate import evaluate as evaluate
    from keras_resnet.inference.load import load as load
    from keras_resnet.models.losses import DetectionLoss as DetectionLoss
    from keras_resnet.models.losses import MaskedBinaryCrossentropy as MaskedBinaryCrossentropy
    from keras_resnet.runtime.precision import loss_scaled as loss_scaled
    from keras_resnet.search.compare import compare as compare
    from keras_resnet.search.hypermodel import ResNetHyperModel as ResNetHyperModel
    from keras_resnet.search.tune import tune as tune
    from keras_resnet.search.tuner import load_tuner as load_tuner
    from keras_resnet.serving.export import export as export
    from keras_resnet.studies.prune import prune as prune
    from keras_resnet.training.dataset import dataset as dataset
    from keras_resnet.training.own_fit import FineTuning as FineTuning
    from keras_resnet.training.own_fit import fit_head as fit_head
    from keras_resnet.training.own_fit import freeze as freeze
    from keras_resnet.training.own_fit import optimizer as optimizer
    from keras_resnet.training.own_fit import schedule as schedule
    from keras_resnet.training.report import Report as Report
    from keras_resnet.training.review import review as review
    from keras_resnet.training.train import train as train
else:
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(_import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
