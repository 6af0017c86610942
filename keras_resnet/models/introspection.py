"""Look into any Keras model: find our networks and their records, and the last Dense layer with what follows it."""

from dataclasses import dataclass, replace

import keras
import numpy as np

from keras_resnet.config.model import ModelRecord
from keras_resnet.errors import UserError
from keras_resnet.models.names import FEATURES, LOGITS, NORMALISE, PREDICTIONS
from keras_resnet.runtime import private

# The tasks whose Dense layer gives a logit for each class.
LABEL_TASKS = ("classify", "multilabel")
# Layers, `keras.ops` operations and activations after which each column still means the same.
COLUMNWISE = {
    *("Average", "Cast", "Dropout", "ExpandDims", "Flatten", "Identity", "Rescaling", "Reshape", "Squeeze"),
    *("LogSoftmax", "Sigmoid", "Softmax", "linear", "log_softmax", "sigmoid", "softmax"),
}


@dataclass(frozen=True)
class OutputPath:
    """The way to a model's output from the last `layer` that decides what its columns mean."""

    # The models around the layer, from the outermost inward.
    models: tuple[keras.Model, ...]
    layer: keras.Operation
    # What the layer reads.
    inputs: list[keras.KerasTensor]
    # What follows it, in order.
    after: tuple[keras.Operation, ...]

    @property
    def rescaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the offset that the Rescaling layers after it apply together."""
        scale, offset = np.ones(1), np.zeros(1)
        for each in self.after:
            if isinstance(each, keras.layers.Rescaling):
                scale, offset = scale * np.ravel(each.scale), offset * np.ravel(each.scale) + np.ravel(each.offset)
        return scale, offset


def output_paths(model: keras.Model, around: tuple[keras.Model, ...] = ()) -> list[OutputPath]:
    """An averaged ensemble has several. A subclassed model has no graph to follow, so it is its own last layer."""
    models = (*around, model)

    def follow(tensor: keras.KerasTensor, after: tuple[keras.Operation, ...]) -> list[OutputPath]:
        layer, inputs = private.producer_of(tensor)
        if isinstance(layer, keras.Model):
            return [replace(path, after=path.after + after) for path in output_paths(layer, models)]
        kind = layer.activation if isinstance(layer, keras.layers.Activation) else type(layer)
        if getattr(kind, "__name__", None) in COLUMNWISE:
            return [path for each in inputs for path in follow(each, (layer, *after))]
        return [OutputPath(models, layer, inputs, after)]

    outputs = getattr(model, "outputs", None) or ()
    return [path for each in outputs for path in follow(each, ())] or [OutputPath(models, model, [], ())]


def last_dense(model: keras.Model) -> OutputPath:
    """The one Dense layer that gives the model's output, for those who fit it or read its input."""
    path, *others = output_paths(model)
    dense = path.layer
    if others or not isinstance(dense, keras.layers.Dense) or not dense.use_bias or len(model.output_shape) != 2:
        raise UserError("The model must end in one Dense layer with a bias, and at most an activation or a Rescaling.")
    if len(path.models) > 1:
        raise UserError(f"The last Dense layer is inside the model {path.models[-1].name!r}. Give that model itself.")
    return path


def final_activation(model: keras.Model) -> str:
    """The name of what the model's last layer applies, such as "softmax" or "rescaling"."""
    last = _last_layer(model)
    return getattr(getattr(last, "activation", type(last)), "__name__", "").lower()


def is_detector(model: keras.Model) -> bool:
    """Also true of a functional or Sequential model that ends in one."""
    return type(_last_layer(model)).__name__ == "CellProbabilities"


def _last_layer(model: keras.Model) -> keras.Layer | None:
    last = model.layers[-1] if model.layers else None
    return _last_layer(last) if isinstance(last, keras.Model) else last


def ends_in_own_classifier(model: keras.Model) -> bool:
    """Whether the output comes from the Dense layer that our builder made, and from no layer of the user's."""
    return all(
        path.layer.name == LOGITS
        and isinstance(path.layer, keras.layers.Dense)
        and path.layer.activation is keras.activations.linear
        and any(layer.name == NORMALISE for layer in path.models[-1].layers)
        for path in output_paths(model)
    )


def is_own_classifier(model: keras.Model) -> bool:
    """Whether our network and its classifier are the model's own layers, and not a model inside it."""
    flat = all(len(path.models) == 1 for path in output_paths(model))
    return flat and ends_in_own_classifier(model) and any(layer.name == FEATURES for layer in model.layers)


def networks_in(model: keras.Model) -> list[keras.Model]:
    """The models that hold our stages directly: this one, or those nested in it."""
    models = [layer for layer in private.all_layers(model) if isinstance(layer, keras.Model)]
    return [each for each in models if any(map(_holds_record, each.layers))]


def records_in(model: keras.Model) -> list[ModelRecord]:
    return [layer.record for layer in private.all_layers(model) if _holds_record(layer)]


def _holds_record(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Rescaling) and isinstance(getattr(layer, "record", None), ModelRecord)


def record_of(model: keras.Model) -> ModelRecord | None:
    """The record of the network in `model`, at any depth. None if it holds no record, or several that differ."""
    records = records_in(model)
    return records[0] if len({each.replace(trained_on=()) for each in records}) == 1 else None


def set_record(model: keras.Model, record: ModelRecord) -> None:
    model.get_layer(NORMALISE).record = record


def classifier_record(model: keras.Model) -> ModelRecord | None:
    """The record whose class names are those of the model's output."""
    record, paths = record_of(model), output_paths(model)
    if is_detector(model):
        return record
    if record and record.fitted_layer:
        last = paths[0].layer
        fitted = len(paths) == 1 and last.name == record.fitted_layer and isinstance(last, keras.layers.Dense)
        return record if fitted and last.units == len(record.class_names) else None
    if not ends_in_own_classifier(model):
        return None
    records = [each for path in paths if (each := record_of(path.models[-1])) and _describes(each, path)]
    alike = len(records) == len(paths) and len({each.interface.replace(trained_on=()) for each in records}) == 1
    return records[0] if alike else None


def _describes(record: ModelRecord, path: OutputPath) -> bool:
    # Labels are the same with and without their activation. Numbers are in their units only after our Rescaling.
    rescalings = [each.name for each in path.after if isinstance(each, keras.layers.Rescaling)]
    in_units = record.task in LABEL_TASKS or rescalings == [PREDICTIONS]
    return in_units and len(record.class_names) == path.layer.units and not record.fitted_layer
