"""Residual networks on Keras 3: build, train, search and export."""

import os as _os
from importlib import import_module as _import_module
from typing import Any as _Any

import wrapt as _wrapt

__version__ = "0.2.0"

# TensorFlow turns oneDNN on by itself only on some processors, and reads this once.
_os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Saved models need our layers registered, but `--help` must not wait for Keras.
_wrapt.register_post_import_hook(lambda _: _import_module("keras_resnet.models.layers"), "keras")

_HOMES = {
    "Backbone": "api",
    "ResNet": "api",
    "ResNet18": "api",
    "ResNet34": "api",
    "ResNet50": "api",
    "ResNet101": "api",
    "ResNet152": "api",
    "ResNetHyperModel": "search.hypermodel",
    "UserError": "errors",
    "detection_split": "api",
    "evaluate": "inference.evaluate",
    "export": "serving.export",
    "load": "inference.load",
    "prune": "studies.prune",
    "train": "training.train",
    "tune": "search.tune",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> _Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
