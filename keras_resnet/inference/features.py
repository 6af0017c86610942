"""What a network's classifier reads of each image, and predictions from that."""

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.console import progress
from keras_resnet.data.dataset import Split
from keras_resnet.errors import UnreadableImage
from keras_resnet.inference.classifier import Engine, KerasClassifier
from keras_resnet.models.heads import LOGITS
from keras_resnet.models.record import final_dense

# bfloat16 moves a calibrated logit by far less than this.
ROUNDING_MARGIN = 0.2


class _Features(KerasClassifier):
    def engine(self, count: int) -> Engine:
        return self.folded(self.precision) if self.folding_pays(count) else super().engine(count)


def pooled_features(model: keras.Model, interface: ModelInterface, images: Split, *, bfloat16: bool) -> np.ndarray:
    """`bfloat16` applies where the network is folded."""
    body = keras.Model(model.inputs[0], final_dense(model)[1])
    body.jit_compile = model.jit_compile
    extractor, rows = _Features(body, interface), []
    extractor.precision = "bfloat16" if bfloat16 else "float32"
    with progress("Computing features", len(images)) as bar:
        for name, row in zip(images.names, extractor.stream(images.source, range(len(images))), strict=True):
            if isinstance(row, UnreadableImage):
                raise UnreadableImage(f"{name}: {row}")
            rows.append(row)
            bar.update()
    return np.stack(rows)


def predict_quickly(classifier: KerasClassifier, images: Split) -> np.ndarray:
    """float32's score in less time: bfloat16 for all images, and float32 again where rounding could matter."""
    task, (kernel, bias) = classifier.task, classifier.model.get_layer(LOGITS).get_weights()
    if not (task.scores_decisions and classifier.folding_pays(len(images))):
        return classifier.predict(images)
    logits = pooled_features(classifier.model, classifier.interface, images, bfloat16=True) @ kernel + bias
    probabilities = task.activate(logits)
    decisions = task.decisions(probabilities)
    close = ~task.hits(task.activate(logits + np.where(decisions, -ROUNDING_MARGIN, ROUNDING_MARGIN)), decisions)
    if close.any():
        probabilities[close] = classifier.predict(images.take(close))
    return probabilities
