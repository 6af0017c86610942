"""The weights of our network inside a user's Keras model."""

import keras

from keras_resnet.config.model import ModelRecord
from keras_resnet.errors import UserError
from keras_resnet.models.detector import is_detector
from keras_resnet.models.heads import LOGITS, PREDICTIONS
from keras_resnet.models.pretrained.weights import Weights, tensors_of
from keras_resnet.models.record import ends_in_own_classifier, networks_in, record_of


def weights_of(model: keras.Model, source: str) -> Weights:
    """The user's own layers are left behind, and with them a classifier that our builder didn't make."""
    networks = networks_in(model)
    if len(networks) != 1 or not (record := record_of(networks[0])):
        raise UserError(f"Weights come from one network that kr.ResNet built, and {source} holds {len(networks)}.")
    network, tensors = networks[0], tensors_of(networks[0])
    sides = dict(zip(("height", "width"), network.inputs[0].shape[1:3], strict=False))
    if all(sides.values()):
        record = record.replace(preprocessing=record.preprocessing.replace(**sides))
    if is_detector(model):
        return Weights(record, source, tensors)
    if LOGITS in tensors and ends_in_own_classifier(model) and (classes := tensors[LOGITS][0].shape[1]) > 1:
        return Weights(record if record.class_names else _numbered(record, network, classes), source, tensors)
    tensors.pop(LOGITS, None)
    return Weights(record.without_classifier(), source, tensors)


def _numbered(record: ModelRecord, network: keras.Model, classes: int) -> ModelRecord:
    """A record has a classifier only where it has class names."""
    last = next((layer.activation for layer in network.layers if layer.name == PREDICTIONS), None)
    task = "multilabel" if last is keras.activations.sigmoid else record.task
    return record.replace(task=task, class_names=tuple(map(str, range(classes))))
