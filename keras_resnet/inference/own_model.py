"""A user's own Keras model: its classes, its preprocessing and its answers, the same for `load` and `export`."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import keras
import numpy as np

from keras_resnet.config.model import ClassNames, ModelInterface
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.sketch import joined
from keras_resnet.config.stored import Precision
from keras_resnet.console import note
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.views import synthetic_views
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import (
    Activation,
    LossInput,
    check_no_activation,
    choose_activation,
    loss_input,
    with_activation,
)
from keras_resnet.inference.keras_runtime import KerasRuntime, in_float32, use_bfloat16
from keras_resnet.inference.predictor import OwnModel, Predictor
from keras_resnet.models.introspection import classifier_record, networks_in, records_in
from keras_resnet.models.layers import DirectConv2D, RecordedRescaling
from keras_resnet.models.own_fit import DIVIDED, check_input_scale
from keras_resnet.runtime.private import all_layers
from keras_resnet.tasks import TASKS, ImageLabels, ImageLevel, task_of

_NOTED: WeakKeyDictionary[keras.Model, set[str]] = WeakKeyDictionary()


def own_predictor(
    model: keras.Model,
    class_names: Sequence[str] | None,
    changes: dict[str, object],
    activation: Activation | None,
    precision: Precision,
) -> Predictor:
    given = own_interface(model, class_names, changes)
    answering, interface, activation = with_answers(model, given, activation, loss_input(model))
    if precision == "bfloat16":
        # That changes the layers, so it gets its own.
        answering = _copy_for_bfloat16(answering)
        use_bfloat16(answering)
    # The user's layers may be in mixed precision, and have to stay so.
    runtime = KerasRuntime(answering, interface, precision, force_float32=precision == "float32")
    return Predictor(runtime, interface, own=OwnModel(model, activation, named=bool(given.class_names)))


def own_interface(model: keras.Model, class_names: Sequence[str] | None, changes: dict[str, object]) -> ModelInterface:
    """The record's, where our head gives the output. `changes` are the user's, to the preprocessing."""
    record: ModelInterface | None = classifier_record(model)
    if of_data := ClassNames.interface_of(class_names):
        task = task_of(of_data)
        if not (task.output == task_of(record).output if record else isinstance(task, ImageLevel)):
            raise UserError(f"These class names are of data for the task {of_data.task!r}, and the model is not.")
        # Names from `kr.dataset` bring the task and preprocessing that the model was trained with.
        same = record and (record.task, record.class_names) == (of_data.task, of_data.class_names)
        kept = record.interface if record and same else of_data
        record = kept.replace(preprocessing=of_data.preprocessing, trained_on=of_data.trained_on)
    preprocessing = _own_preprocessing(model, record.preprocessing if record else None, changes)
    preprocessing.check_grey_or_colour()
    check_habits(model, preprocessing)
    jpeg = ", with JPEG decoded as TensorFlow does by default" if preprocessing.jpeg_dct == "fast" else ""
    if not of_data:
        given = f"The model is given pixels from 0 to 255, {preprocessing.describe()}{jpeg}."
        _note_once(model, f"{given} To change that, pass `preprocessing` to kr.load or kr.export.")
    if class_names is None and record:
        _note_once(model, f"The class names saved in the model are used: {_some(record.class_names)}.")
    interface = record.interface if record else ModelInterface(preprocessing=preprocessing)
    trained_on = joined(interface.trained_on, *(each.trained_on for each in records_in(model)))
    return changed(interface.replace(trained_on=trained_on), class_names, dict(preprocessing))


def with_answers(
    model: keras.Model, interface: ModelInterface, asked: Activation | None, loss: LossInput | None
) -> tuple[keras.Model, ModelInterface, Activation]:
    """The same layers in a model that gives the task's output, with a name for each column, and what it applies.

    The model is a new one, so that the user's keeps its compiled functions.
    """
    task, shape, views = task_of(interface), interface.preprocessing.shape, synthetic_views(interface.preprocessing)
    activation: Activation = "none"
    with in_float32(model):
        images = model.inputs[0] if getattr(model, "inputs", None) else keras.Input(shape)
        output, *others = model.outputs if getattr(model, "inputs", None) else keras.tree.flatten(model(images))
        if others:
            raise UserError(f"A model must have one output, and this one has {1 + len(others)}.")
        samples = np.asarray(keras.Model(images, output).predict_on_batch(views.astype(np.float32)), np.float64)
        if not np.isfinite(samples).all():
            raise UserError("The model's output is not finite, so its training diverged.")
        if isinstance(task, ImageLevel):
            samples = _as_rows(samples, len(views))
            if output.shape[1:] != samples.shape[1:]:
                output = keras.ops.reshape(output, (-1, samples.shape[1]))
        if isinstance(task, ImageLabels):
            activation, why = choose_activation(model, asked, loss, shape, samples)
            output = with_activation(output, activation)
            _note_once(model, why)
        else:
            # Only a record or a data set names such a task, and the output is then in its units already.
            check_no_activation(asked)
    if isinstance(task, ImageLevel):
        numbered = interface.replace(class_names=tuple(map(str, range(output.shape[1]))))
        interface = changed(numbered, interface.class_names or None, {})
    return keras.Model(images, output, name=model.name), interface, activation


def changed(interface: ModelInterface, class_names: Sequence[str] | None, changes: dict[str, object]) -> ModelInterface:
    own = interface.class_names
    names = own if class_names is None else tuple(map(str, class_names))
    if own and len(names) != len(own):
        raise UserError(f"The model has {len(own)} classes, but {len(names)} class names were given.")
    return interface.replace(class_names=names, preprocessing=interface.preprocessing.replace(**changes))


def check_habits(model: keras.Model, preprocessing: Preprocessing) -> None:
    """What stops `fit` also stops a model that got past it, by a custom loop or a caught error."""
    layers = all_layers(model)
    for layer in layers:
        if isinstance(layer, DirectConv2D):
            layer.check_not_frozen()
    if watches := [layer.watch for layer in layers if isinstance(layer, RecordedRescaling) and layer.watch]:
        if any(watch.divided for watch in watches):
            raise UserError(DIVIDED)
        check_input_scale(model, synthetic_views(preprocessing))


def with_classes_of(predictor: Predictor, dataset: Dataset) -> Predictor:
    """A model that doesn't know its classes or its task takes the data's, where those have one reading."""
    if not predictor.own or predictor.task.output != TASKS[dataset.task].output:
        return predictor
    interface, names, own = predictor.interface, tuple(dataset.class_names), tuple(predictor.class_names)
    # Weights from a model without names bring numbers in their place.
    numbers = own == tuple(map(str, range(len(own)))) and not set(names) <= set(own)
    if dataset.named and (numbers or not predictor.own.named):
        _check_one_reading(dataset, len(own))
        note(f"The model has no class names, so its outputs are taken as the data's classes: {_some(names)}.")
        interface = interface.replace(class_names=names)
    # Only a record says which task a model was trained for, and "classify" is also its default.
    if interface.task == ModelInterface.model_fields["task"].default:
        interface = interface.replace(task=dataset.task)
    return Predictor(predictor.runtime, interface, own=predictor.own)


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


def _note_once(model: keras.Model, message: str | None) -> None:
    if message and message not in (noted := _NOTED.setdefault(model, set())):
        noted.add(message)
        note(message)


def _as_rows(output: np.ndarray, count: int) -> np.ndarray:
    if output.shape[:1] != (count,) or sum(size > 1 for size in output.shape[1:]) > 1:
        raise UserError(
            f"For {count} images the model gives shape {output.shape}, not one score per class. "
            "Give it with its classifier."
        )
    return output.reshape(count, -1)


def _own_preprocessing(model: keras.Model, recorded: Preprocessing | None, changes: dict[str, object]) -> Preprocessing:
    """By default the recorded one at the model's size, or else that of `keras.utils.image_dataset_from_directory`."""
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1 or (inputs and len(inputs[0].shape) != 4):
        raise UserError("A model must have one input, of shape (height, width, channels), and this one has not.")
    shape = inputs[0].shape[1:] if inputs else ()
    known = {name: size for name, size in zip(("height", "width", "channels"), shape, strict=False) if size}
    if not recorded and not {"height", "width"} <= (known | changes).keys():
        raise UserError(
            "The model takes any size. Say which it was trained at: --size 224, "
            "or to kr.load or kr.export preprocessing={'height': 224, 'width': 224}."
        )
    if any(changes.get(name, size) != size for name, size in known.items()):
        raise UserError(f"The model takes images of shape {shape}, and `preprocessing` asks for another.")
    if recorded:
        return recorded.replace(**known | changes)
    plain = Preprocessing.of(known | changes)
    if (plain.resize, plain.interpolation) != ("stretch", "bilinear") or changes.get("antialias"):
        return plain
    return plain.replace(**{"antialias": False, "jpeg_dct": "fast", **changes})


def _copy_for_bfloat16(model: keras.Model) -> keras.Model:
    if not networks_in(model):
        raise UserError("bfloat16 is for a network from kr.ResNet, and this model holds none. Leave out the precision.")
    try:
        twin = keras.models.clone_model(model)
        twin.set_weights(model.get_weights())
    except (NotImplementedError, TypeError, ValueError):
        raise UserError("bfloat16 runs a copy of the model, which Keras can't clone. Leave out precision.") from None
    return twin
