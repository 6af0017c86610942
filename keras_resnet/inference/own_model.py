"""A user's own Keras model as a classifier, with the answers that its export would give."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.stored import Precision
from keras_resnet.console import note
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.synthetic import synthetic_views
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import (
    UNKNOWN,
    Activation,
    Bounds,
    check_no_activation,
    choose_activation,
    layer_bounds,
    output_rows,
)
from keras_resnet.inference.classifier import Classifier, Engine, LoadedClassifier
from keras_resnet.inference.interface import names_for, own_interface
from keras_resnet.inference.losses import loss_input
from keras_resnet.inference.precision import Network, in_float32
from keras_resnet.models.record import networks_in
from keras_resnet.tasks import TASKS, ImageLabels, task_of

SUBJECT = "The classifier"


class OwnClassifier(LoadedClassifier):
    """`model` shares the layers of the user's `original`, and gives a probability for each class."""

    def __init__(
        self,
        original: keras.Model,
        class_names: Sequence[str] | None,
        changes: dict[str, object],
        activation: Activation | None,
        precision: Precision,
    ) -> None:
        interface = own_interface(original, class_names, changes, SUBJECT)
        shape, views = interface.preprocessing.shape, synthetic_views(interface.preprocessing)
        task = task_of(interface)
        # Another precision changes the layers, so it gets its own.
        network = original if precision == "float32" else _copy_for_bfloat16(original)
        with in_float32(network):
            model = _functional(network, shape)
            samples = model.predict_on_batch(views.astype(np.float32))
            if isinstance(task, ImageLabels):
                samples, bounds = output_rows(samples, len(views)), _bounds(network, shape)
        if not np.isfinite(samples).all():
            raise UserError("The model's output is not finite, so its training diverged.")
        self.original, self.named, units = original, bool(interface.class_names), samples.shape[-1]
        self.activation: Activation = "none"
        if not isinstance(task, ImageLabels):
            check_no_activation(activation)
        else:
            self.activation = choose_activation(original, activation, loss_input(original), bounds, samples, SUBJECT)
            model = _with_activation(model, self.activation, units)
            interface = interface.replace(class_names=names_for(interface, max(units, 2)))
        super().__init__(model, interface, None, precision)

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return self._in_own_precision(super().probabilities, views)

    def engine(self, count: int) -> Engine:
        engine = super().engine(count)
        return engine._replace(network=partial(self._in_own_precision, engine.network))

    def _in_own_precision(self, network: Network, views: list[np.ndarray]) -> np.ndarray:
        """The user's layers may be in mixed precision, and have to stay so."""
        with in_float32(self.model) if self.precision == "float32" else nullcontext():
            return network(views)


def with_classes_of(classifier: Classifier, dataset: Dataset) -> Classifier:
    """A model that doesn't know its classes or its task takes the data's, where those have one reading."""
    if not isinstance(classifier, OwnClassifier) or classifier.task.output != TASKS[dataset.task].output:
        return classifier
    interface, names, own = classifier.interface, tuple(dataset.class_names), tuple(classifier.class_names)
    # Weights from a model without names bring numbers in their place.
    numbers = own == tuple(map(str, range(len(own)))) and not set(names) <= set(own)
    if dataset.named and (numbers or not classifier.named):
        _check_one_reading(dataset, len(own))
        note(f"The model has no class names, so its outputs are taken as the data's classes: {_some(names)}.")
        interface = interface.replace(class_names=names)
    # Only a record says which task a model was trained for, and "classify" is also its default.
    if interface.task == ModelInterface.model_fields["task"].default:
        interface = interface.replace(task=dataset.task)
    matched = copy(classifier)
    matched.interface, matched.task, matched.class_names = interface, task_of(interface), list(interface.class_names)
    return matched


def _check_one_reading(dataset: Dataset, classes: int) -> None:
    names = list(dataset.class_names)
    if len(names) != classes:
        problem = f"has {classes} outputs for the {len(names)} classes of {dataset.source}"
    elif names != sorted(names):
        # `keras.utils.image_dataset_from_directory` sorts as text.
        problem = f"its outputs could be in the order {_some(names)} or in the order {_some(sorted(names))}"
    else:
        return
    raise UserError(
        f"The model has no class names, and {problem}. "
        "Name its outputs in order: --class-names A,B,... or kr.load(model, class_names=[...])."
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")


def _functional(model: keras.Model, shape: tuple[int, ...]) -> keras.Model:
    """The same layers in a model of our own, so that the user's keeps its compiled functions."""
    if getattr(model, "inputs", None):
        return keras.Model(model.inputs[0], model.outputs, name=model.name)
    images = keras.Input(shape)
    return keras.Model(images, keras.tree.flatten(model(images)))


def _bounds(model: keras.Model, shape: tuple[int, ...]) -> Bounds:
    if (found := layer_bounds(model)) is not UNKNOWN or keras.backend.backend() != "tensorflow":
        return found
    from keras_resnet.inference.graph.bounds import bounds
    from keras_resnet.inference.graph.frozen import trace

    return bounds(trace(model, shape))


def _with_activation(model: keras.Model, activation: Activation, units: int) -> keras.Model:
    """One column for each class. A single unit is the second of two classes."""
    rows = model.outputs[0]
    if rows.shape[1:] != (units,):
        rows = keras.ops.reshape(rows, (-1, units))
    if activation != "none":
        rows = keras.layers.Activation(activation, dtype="float32", name=f"applied_{activation}")(rows)
    if units == 1:
        rows = keras.ops.concatenate([1 - rows, rows], 1)
    return keras.Model(model.inputs[0], rows, name=model.name)


def _copy_for_bfloat16(model: keras.Model) -> keras.Model:
    if not networks_in(model):
        raise UserError("bfloat16 is for a network from kr.ResNet, and this model holds none. Leave out the precision.")
    try:
        twin = keras.models.clone_model(model)
        twin.set_weights(model.get_weights())
    except (NotImplementedError, TypeError, ValueError):
        raise UserError(
            "bfloat16 runs a copy of the model, and Keras can't clone it. Leave out the precision."
        ) from None
    return twin
