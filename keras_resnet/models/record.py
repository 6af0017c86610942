"""Find a network's record, and whether its classifier gives the output of the model around it."""

import keras

from keras_resnet.config.model import ModelRecord
from keras_resnet.errors import UserError
from keras_resnet.models.detector import is_detector
from keras_resnet.models.heads import FEATURES, LOGITS
from keras_resnet.models.layers import RecordedRescaling
from keras_resnet.models.names import NORMALISE
from keras_resnet.runtime import private

# Layers, `keras.ops` operations and activations after which each column is still the same class.
COLUMNWISE = {
    *("Average", "Cast", "Dropout", "ExpandDims", "Flatten", "Identity", "Reshape", "Squeeze"),
    *("LogSoftmax", "Sigmoid", "Softmax", "linear", "log_softmax", "sigmoid", "softmax"),
}

# The models around an operation, from the outermost inward, and the operation.
OutputPath = tuple[tuple[keras.Model, ...], keras.Operation]


def record_of(model: keras.Model) -> ModelRecord | None:
    """The record of the network in `model`, at any depth. None if it holds no record, or several that differ."""
    records = records_in(model)
    return records[0] if len({each.replace(trained_on=()) for each in records}) == 1 else None


def records_in(model: keras.Model) -> list[ModelRecord]:
    return [layer.record for layer in private.all_layers(model) if isinstance(layer, RecordedRescaling)]


def set_record(model: keras.Model, record: ModelRecord) -> None:
    model.get_layer(NORMALISE).record = record


def classifier_record(model: keras.Model) -> ModelRecord | None:
    """The record whose class names are those of the model's output."""
    if is_detector(model):
        return record_of(model)
    if not ends_in_own_classifier(model):
        record, (_, last), *others = record_of(model), *heads(model)
        fitted = record and not others and last.name == record.fitted_layer and isinstance(last, keras.layers.Dense)
        return record if record and fitted and last.units == len(record.class_names) else None
    found = [(record_of(models[-1]), dense.units) for models, dense in heads(model)]
    records = [
        record for record, units in found if record and len(record.class_names) == units and not record.fitted_layer
    ]
    alike = len(records) == len(found) and len({each.interface.replace(trained_on=()) for each in records}) == 1
    return records[0] if alike else None


def ends_in_own_classifier(model: keras.Model) -> bool:
    """Whether the output comes from the classifier that our builder made, and from no layer of the user's."""
    return all(
        operation.name == LOGITS
        and isinstance(operation, keras.layers.Dense)
        and operation.activation is keras.activations.linear
        and any(layer.name == NORMALISE for layer in models[-1].layers)
        for models, operation in heads(model)
    )


def is_own_classifier(model: keras.Model) -> bool:
    """Whether our network and its classifier are the model's own layers, and not a model inside it."""
    flat = all(len(models) == 1 for models, _ in heads(model))
    return flat and ends_in_own_classifier(model) and any(layer.name == FEATURES for layer in model.layers)


def heads(model: keras.Model, around: tuple[keras.Model, ...] = ()) -> list[OutputPath]:
    """The last operations that decide what the output's columns mean. An averaged ensemble has several."""
    models = (*around, model)
    # A subclassed model has no graph of layers to follow.
    waiting = list(getattr(model, "outputs", None) or ())
    found: list[OutputPath] = [] if waiting else [(models, model)]
    while waiting:
        operation, inputs = private.producer_of(waiting.pop())
        kind = operation.activation if isinstance(operation, keras.layers.Activation) else type(operation)
        if isinstance(operation, keras.Model):
            found += heads(operation, models)
        elif getattr(kind, "__name__", None) in COLUMNWISE:
            waiting += inputs
        else:
            found.append((models, operation))
    return found


def final_activation(model: keras.Model) -> str:
    """The name of what the model's last layer applies, such as "softmax"."""
    last = model.layers[-1]
    if isinstance(last, keras.Model):
        return final_activation(last)
    return getattr(getattr(last, "activation", type(last)), "__name__", "").lower()


def networks_in(model: keras.Model) -> list[keras.Model]:
    """The models that hold our stages directly: this one, or those nested in it."""
    models = [layer for layer in private.all_layers(model) if isinstance(layer, keras.Model)]
    return [each for each in models if any(isinstance(layer, RecordedRescaling) for layer in each.layers)]


def final_dense(model: keras.Model) -> tuple[keras.layers.Dense, keras.KerasTensor]:
    """The layer that gives the model's classes, and what it reads."""
    (models, dense), *others = heads(model)
    if others or not isinstance(dense, keras.layers.Dense) or not dense.use_bias or len(model.output_shape) != 2:
        raise UserError("The model must end in one Dense layer with a bias, and at most an activation after it.")
    if len(models) > 1:
        raise UserError(f"The last Dense layer is inside the model {models[-1].name!r}. Give that model itself.")
    operation, inputs = None, model.outputs
    while operation is not dense:
        operation, inputs = private.producer_of(inputs[0])
    return dense, inputs[0]
