"""Find a network's record, and whether its classifier gives the output of the model around it."""

import keras

from keras_resnet.config.model import ModelRecord
from keras_resnet.models.layers import RecordedRescaling

# Layers, `keras.ops` operations and activations after which each column is still the same class.
COLUMNWISE = {
    *("Average", "Cast", "Dropout", "ExpandDims", "Flatten", "Identity", "Reshape", "Squeeze"),
    *("LogSoftmax", "Sigmoid", "Softmax", "linear", "log_softmax", "sigmoid", "softmax"),
}

# The models around an operation, from the outermost inward, and the operation.
Head = tuple[tuple[keras.Model, ...], keras.Operation]


def record_of(model: keras.Model) -> ModelRecord | None:
    """The record of the network in `model`, at any depth. None if it holds no record, or several that differ."""
    records = {layer.record for layer in model._flatten_layers() if isinstance(layer, RecordedRescaling)}
    return records.pop() if len(records) == 1 else None


def classifier_record(model: keras.Model) -> ModelRecord | None:
    """The record whose class names are those of the model's output."""
    if not ends_in_own_classifier(model):
        return None
    found = [(record_of(models[-1]), dense.units) for models, dense in heads(model)]
    records = [record for record, units in found if record and len(record.class_names or ()) == units]
    alike = len(records) == len(found) and len({(each.class_names, each.preprocessing) for each in records}) == 1
    return records[0] if alike else None


def ends_in_own_classifier(model: keras.Model) -> bool:
    """Whether the output comes from the classifier that our builder made, and from no layer of the user's."""
    return all(
        operation.name == "logits"
        and isinstance(operation, keras.layers.Dense)
        and operation.activation is keras.activations.linear
        and any(layer.name == "normalise" for layer in models[-1].layers)
        for models, operation in heads(model)
    )


def heads(model: keras.Model, around: tuple[keras.Model, ...] = ()) -> list[Head]:
    """The last operations that decide what the output's columns mean. An averaged ensemble has several."""
    models = (*around, model)
    # A subclassed model has no graph of layers to follow.
    waiting = list(getattr(model, "outputs", None) or ())
    found: list[Head] = [] if waiting else [(models, model)]
    while waiting:
        operation, node, _ = waiting.pop()._keras_history
        kind = operation.activation if isinstance(operation, keras.layers.Activation) else type(operation)
        if isinstance(operation, keras.Model):
            found += heads(operation, models)
        elif getattr(kind, "__name__", None) in COLUMNWISE:
            waiting += operation._inbound_nodes[node].input_tensors
        else:
            found.append((models, operation))
    return found
