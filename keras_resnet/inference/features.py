"""What a network's classifier reads of each image, and predictions from that."""

from typing import Any

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.data.dataset import Split
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Engine, KerasClassifier
from keras_resnet.inference.tracing import last_dense, recording
from keras_resnet.models.heads import FEATURES, LOGITS
from keras_resnet.models.record import final_dense, is_own_classifier
from keras_resnet.tasks import Classify

# bfloat16 moves a calibrated logit by far less than this.
ROUNDING_MARGIN = 0.2


class _Features(KerasClassifier):
    def engine(self, count: int) -> Engine:
        return self.folded(self.precision) if self.folding_pays(count) else super().engine(count)


def pooled_features(model: keras.Model, interface: ModelInterface, images: Split, *, bfloat16: bool) -> np.ndarray:
    """`bfloat16` applies where the network is folded."""
    body = keras.Model(model.inputs[0], final_dense(model)[1])
    body.jit_compile = model.jit_compile
    extractor = _Features(body, interface)
    extractor.precision = "bfloat16" if bfloat16 else "float32"
    return extractor.predict_all(images, "Computing features")


def predict_quickly(classifier: KerasClassifier, images: Split) -> np.ndarray:
    """float32's score in less time: bfloat16 for all images, and float32 again where rounding could matter."""
    task, (kernel, bias) = classifier.task, classifier.model.get_layer(LOGITS).get_weights()
    if not (isinstance(task, Classify) and classifier.folding_pays(len(images))):
        return classifier.predict(images)
    logits = pooled_features(classifier.model, classifier.interface, images, bfloat16=True) @ kernel + bias
    probabilities = task.activate(logits)
    decisions = task.decisions(probabilities)
    close = ~task.hits(task.activate(logits + np.where(decisions, -ROUNDING_MARGIN, ROUNDING_MARGIN)), decisions)
    if close.any():
        probabilities[close] = classifier.predict(images.take(close))
    return probabilities


class _DenseInput(keras.Model):
    """What the last dense layer reads, in a model of the user's."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="dense_input", dtype="float32")
        self.model = model

    def call(self, images: Any) -> Any:
        with recording(self.model) as calls:
            output = self.model(images, training=False)
        if not (dense := last_dense(calls, keras.tree.flatten(output)[0].shape[-1])):
            raise UserError("Embeddings are what a model's last Dense layer reads, and this one doesn't end in one.")
        return keras.ops.cast(dense.inputs, "float32")


def keras_embedder(classifier: KerasClassifier) -> KerasClassifier:
    model = classifier.model
    if is_own_classifier(model):
        body = keras.Model(model.input, model.get_layer(FEATURES).output)
    else:
        body = _DenseInput(model)
        # Outside a traced function, whose errors Keras would bury in its own.
        body.call(keras.ops.zeros((1, *classifier.preprocessing.shape)))
    body.jit_compile = model.jit_compile
    embedder = _Features(body, classifier.interface)
    embedder.precision = classifier.precision
    return embedder
