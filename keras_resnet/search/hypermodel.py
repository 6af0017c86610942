"""The search space for any of Keras Tuner's built-in tuners."""

import itertools
from collections.abc import Sequence
from inspect import signature
from typing import Any

import keras
import keras_tuner

from keras_resnet.builders import ResNet
from keras_resnet.config.architecture import NetworkOptions, family_of
from keras_resnet.config.search import DIMENSIONS, SearchSettings
from keras_resnet.config.settings import PRETRAINED_SEARCH_DEPTHS, SEARCH_DEPTHS
from keras_resnet.errors import UserError
from keras_resnet.models.introspection import final_activation, records_in
from keras_resnet.models.losses import MaskedBinaryCrossentropy, sure_accuracy
from keras_resnet.models.pretrained.sources import has_imagenet_weights, open_weights
from keras_resnet.runtime.precision import choose_runtime, loss_scaled, requested_precision
from keras_resnet.tasks import task_of

NETWORK = (*NetworkOptions.model_fields, "frozen_batch_norm", "output_stride")
OPTIMIZER, FIT = ("learning_rate", "weight_decay"), ("batch_size", "epochs")
APPLIED = (*NETWORK, *OPTIMIZER, *FIT)


def default_learning_rate(*, pretrained: bool) -> float:
    return 1e-4 if pretrained else 3e-3


class ResNetHyperModel(keras_tuner.HyperModel):
    """Depth and shortcut, and optionally width, version and Adam's learning rate, as hyperparameters.

    The models take pixels from 0 to 255 and integer or one-hot labels, and report `accuracy`. With the `class_names`
    of `kr.dataset`, they need no `input_shape` or `classes`, and get the loss and metrics of the data's task.
    A hyperparameter that the tuner brings is applied if it is in `APPLIED`, and refused otherwise.
    `builder` holds further arguments of `ResNet`, which all trials share. The depths default to 20 and 32,
    with ImageNet weights to 18, 34 and 50, and with other weights to their own.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | None = None,
        classes: int | None = None,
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
        if classes is None and builder.get("class_names") is None:
            raise UserError("Give class_names=data.class_names, or input_shape and classes.")
        # Now, since a tuner would only log the error of each trial.
        NetworkOptions.of({key: value for key, value in builder.items() if key not in signature(ResNet).parameters})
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
        # A network that can't be built would fail its trial, and three in a row end the search.
        variant = {name: value for name, value in self.builder.items() if name in NetworkOptions.model_fields}
        for depth, shortcut in itertools.product(checked.depths, checked.shortcuts):
            options = NetworkOptions.of(variant | {"depth": depth, "shortcut": shortcut})
            options.architecture()
            if weights == "imagenet" and not has_imagenet_weights(options):
                raise UserError(f"There are no ImageNet weights for depth {depth} with shortcut {shortcut}.")
        # Chosen now, because the tuner resets Keras's global policy before each trial.
        self.runtime = choose_runtime(requested_precision(precision), xla)

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        self._refuse_unknown(hp)
        for name, choices in self.space.items():
            if name not in hp:
                hp.Choice(name, choices)
        model = ResNet(precision=self.runtime.precision, **self.builder | _values(hp, NETWORK))
        rate = {"learning_rate": default_learning_rate(pretrained=self.pretrained)}
        optimizer = keras.optimizers.Adam(**rate | _values(hp, OPTIMIZER))
        if self.runtime.precision == "mixed_float16":
            optimizer = loss_scaled(optimizer)
        model.compile(optimizer, **_loss_and_metrics(model), jit_compile=self.runtime.xla)
        return model

    def fit(self, hp: keras_tuner.HyperParameters, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        x, y = kwargs.get("x", args[0] if args else None), kwargs.get("y", args[1] if len(args) > 1 else None)
        if y is None and "batch_size" in hp:
            raise UserError("The hyperparameter 'batch_size' can't change data that is in batches. Give arrays.")
        if "epochs" in hp and "tuner/epochs" in hp.values:
            raise UserError("Hyperband chooses each trial's epochs. Leave out the hyperparameter 'epochs'.")
        # A tuner's own `optimizer` has replaced ours.
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        for name, value in _values(hp, OPTIMIZER).items() if self._is_stock() else ():
            setattr(optimizer, name, value)
        labels = x[0][1] if isinstance(x, keras.utils.PyDataset) else getattr(x, "element_spec", (x, y))[1]
        shape: Any = getattr(labels, "shape", ())
        if len(shape) == 2 and shape[1] == model.output_shape[-1] and model.loss == "sparse_categorical_crossentropy":
            model.compile(
                model.optimizer, "categorical_crossentropy", metrics=["accuracy"], jit_compile=self.runtime.xla
            )
        return model.fit(*args, **kwargs | _values(hp, FIT))

    def _is_stock(self) -> bool:
        """A subclass may apply hyperparameters in its own way."""
        return (type(self).build, type(self).fit) == (ResNetHyperModel.build, ResNetHyperModel.fit)

    def _refuse_unknown(self, hp: keras_tuner.HyperParameters) -> None:
        unknown = [each.name for each in hp.space if each.name not in APPLIED and not each.name.startswith("tuner/")]
        if unknown and self._is_stock():
            raise UserError(
                f"ResNetHyperModel can't apply the hyperparameter {unknown[0]!r}. It applies {', '.join(APPLIED)}. "
                "For others, subclass it."
            )


def _loss_and_metrics(model: keras.Model) -> dict[str, Any]:
    if final_activation(model) == "sigmoid":
        accuracy = keras.metrics.MeanMetricWrapper(sure_accuracy, name="accuracy")
        return {"loss": MaskedBinaryCrossentropy(), "metrics": [accuracy]}
    return task_of(records_in(model)[0]).compile_arguments()


def _values(hp: keras_tuner.HyperParameters, names: Sequence[str]) -> dict[str, Any]:
    return {name: hp[name] for name in names if name in hp}
