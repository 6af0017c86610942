"""The classes and preprocessing of a user's own Keras model."""

from collections.abc import Sequence

import keras

from keras_resnet.config.model import ClassNames, ModelInterface
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.sketch import joined
from keras_resnet.console import note
from keras_resnet.data.synthetic import synthetic_views
from keras_resnet.errors import UserError
from keras_resnet.models.guards import DIVIDED, check_input_scale
from keras_resnet.models.layers import DirectConv2D, RecordedRescaling
from keras_resnet.models.record import classifier_record, records_in
from keras_resnet.runtime.private import all_layers
from keras_resnet.tasks import ImageLevel, task_of


def own_interface(
    model: keras.Model, class_names: Sequence[str] | None, changes: dict[str, object], subject: str
) -> ModelInterface:
    """The record's, where our classifier gives the output. `subject` is what the notes say feeds the model."""
    record: ModelInterface | None = classifier_record(model)
    if of_data := ClassNames.interface_of(class_names):
        if isinstance(task_of(of_data), ImageLevel) != (not record or isinstance(task_of(record), ImageLevel)):
            raise UserError(f"These class names are of data for the task {of_data.task!r}, and the model is not.")
        # Names from `kr.dataset` bring the task and preprocessing that the model was trained with.
        same = record and (record.task, record.class_names) == (of_data.task, of_data.class_names)
        record = of_data.replace(thresholds=record.thresholds) if record and same else of_data
    preprocessing = _own_preprocessing(model, record.preprocessing if record else None, changes)
    preprocessing.check_grey_or_colour()
    check_habits(model, preprocessing)
    jpeg = ", with JPEG decoded as TensorFlow does by default" if preprocessing.jpeg_dct == "fast" else ""
    if not of_data:
        note(
            f"{subject} gives the model pixels from 0 to 255, {preprocessing.describe()}{jpeg}. "
            "To change that, pass `preprocessing` to kr.load or kr.export."
        )
    if class_names is None and record:
        note(
            f"The classes are the model's, from {record.class_names[0]!r} on. "
            "To change them, pass `class_names` to kr.load or kr.export."
        )
    interface = record.interface if record else ModelInterface(preprocessing=preprocessing)
    trained_on = joined(interface.trained_on, *(each.trained_on for each in records_in(model)))
    return changed(interface.replace(trained_on=trained_on), class_names, dict(preprocessing))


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


def changed(interface: ModelInterface, class_names: Sequence[str] | None, changes: dict[str, object]) -> ModelInterface:
    names = interface.class_names if class_names is None else tuple(map(str, class_names))
    return interface.replace(class_names=names, preprocessing=interface.preprocessing.replace(**changes))


def names_for(interface: ModelInterface, classes: int) -> tuple[str, ...]:
    """A name for each of a model's outputs. Classes without names are numbered."""
    names = interface.class_names or tuple(map(str, range(classes)))
    if len(names) != classes:
        raise UserError(f"The model has {classes} classes, but {len(names)} class names were given.")
    return names


def _own_preprocessing(model: keras.Model, recorded: Preprocessing | None, changes: dict[str, object]) -> Preprocessing:
    """By default the recorded one at the model's size, or else that of `keras.utils.image_dataset_from_directory`."""
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1 or (inputs and len(inputs[0].shape) != 4):
        raise UserError("A classifier has one input, of shape (height, width, channels), and this model does not.")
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
