"""What a network's classifier reads of each image."""

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.console import progress
from keras_resnet.data.dataset import Split
from keras_resnet.errors import UnreadableImage
from keras_resnet.inference.classifier import Engine, KerasClassifier
from keras_resnet.models.heads import FEATURES


class _Features(KerasClassifier):
    def engine(self, count: int) -> Engine:
        return self.folded(self.precision) if self.folding_pays(count) else super().engine(count)


def pooled_features(model: keras.Model, interface: ModelInterface, images: Split, *, bfloat16: bool) -> np.ndarray:
    """`bfloat16` applies where the network is folded."""
    body = keras.Model(model.input, model.get_layer(FEATURES).output)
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
