"""The search space for any of Keras Tuner's built-in tuners."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import keras_tuner

from keras_resnet.builders import ResNet
from keras_resnet.config.architecture import NetworkOptions, family_of
from keras_resnet.config.defaults import PRETRAINED_SEARCH_DEPTHS, SEARCH_DEPTHS
from keras_resnet.config.search import DIMENSIONS, SearchSettings
from keras_resnet.errors import UserError
from keras_resnet.models.pretrained.sources import has_imagenet_weights, open_weights
from keras_resnet.runtime.loss_scaling import loss_scaled
from keras_resnet.runtime.precision import choose_runtime, requested_precision


def default_learning_rate(*, pretrained: bool) -> float:
    return 1e-4 if pretrained else 3e-3


class ResNetHyperModel(keras_tuner.HyperModel):
    """Depth and shortcut, and optionally width, version and Adam's learning rate, as hyperparameters.

    The models take pixels from 0 to 255 and integer or one-hot labels, and report `accuracy`.
    `builder` holds further arguments of `ResNet`, which all trials share. The depths default to 20 and 32,
    with ImageNet weights to 18, 34 and 50, and with other weights to their own.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        depths: Sequence[int] | None = None,
        shortcuts: Sequence[str] | None = None,
        *,
        widths: Sequence[float] = (),
        versions: Sequence[str] = (),
        learning_rates: Sequence[float] = (),
        precision: str | None = None,
        xla: bool | None = None,
        name: str | None = None,
        **builder: Any,
    ) -> None:
        super().__init__(name=name)
        weights = SearchSettings.of({"weights": builder.get("weights")}).starting_weights(photos=False)
        self.pretrained = weights != "none"
        if weights == "none":
            depths = depths or SEARCH_DEPTHS["imagenet" if builder.get("family") == "imagenet" else "cifar"]
            shortcuts = shortcuts or ("A", "B", "C")
        elif weights == "imagenet":
            depths, shortcuts = depths or PRETRAINED_SEARCH_DEPTHS, shortcuts or ("B",)
        else:
            own = open_weights(weights).record.architecture
            depths, shortcuts = depths or (), shortcuts or (own.shortcut,)
            builder = {"family": own.family, **builder}
        lists = {"widths": widths, "versions": versions, "learning_rates": learning_rates}
        checked = SearchSettings.of({"depths": depths, "shortcuts": shortcuts, **lists})
        self.space = {
            one: list(dict.fromkeys(values)) for many, one in DIMENSIONS.items() if (values := getattr(checked, many))
        }
        self.builder = {"input_shape": input_shape, "classes": classes, **builder}
        self.builder["family"] = builder.get("family") or family_of(checked.depths)
        for depth in checked.depths:
            NetworkOptions.of(
                {"depth": depth, "family": self.builder["family"], "block": builder.get("block")}
            ).architecture()
        # A network without weights would fail its trial, and three in a row end the search.
        for depth, shortcut in itertools.product(checked.depths, checked.shortcuts) if weights == "imagenet" else ():
            variant = {name: value for name, value in self.builder.items() if name in NetworkOptions.model_fields}
            if not has_imagenet_weights(NetworkOptions.of(variant | {"depth": depth, "shortcut": shortcut})):
                raise UserError(
                    f"There are no ImageNet weights for this net at depth {depth} with shortcut {shortcut}."
                )
        # Chosen now, because the tuner resets Keras's global policy before each trial.
        self.runtime = choose_runtime(requested_precision(precision), xla)

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        values = {name: hp.Choice(name, choices) for name, choices in self.space.items()}
        rate = values.pop("learning_rate", default_learning_rate(pretrained=self.pretrained))
        model = ResNet(precision=self.runtime.precision, **values, **self.builder)
        optimizer = keras.optimizers.Adam(rate)
        if self.runtime.precision == "mixed_float16":
            optimizer = loss_scaled(optimizer)
        self._compile(model, optimizer, "sparse_categorical_crossentropy")
        return model

    def fit(self, hp: keras_tuner.HyperParameters, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        x, y = kwargs.get("x", args[0] if args else None), kwargs.get("y", args[1] if len(args) > 1 else None)
        shape: Any = getattr(getattr(x, "element_spec", (x, y))[1], "shape", ())
        if len(shape) == 2 and shape[1] == self.builder["classes"] and model.loss == "sparse_categorical_crossentropy":
            self._compile(model, model.optimizer, "categorical_crossentropy")
        return model.fit(*args, **kwargs)

    def _compile(self, model: keras.Model, optimizer: keras.optimizers.Optimizer, loss: str) -> None:
        model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=self.runtime.xla)
