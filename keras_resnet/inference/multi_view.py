"""The paper's ways to average several views of an image."""

from functools import partial

import numpy as np

from keras_resnet.data.views import ten_crops, whole_view
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Classifier, Engine, KerasClassifier, run_batch
from keras_resnet.inference.precision import Network
from keras_resnet.models.network import any_size

# The paper's shorter sides for a crop of 224.
SCALES = (224, 256, 384, 480, 640)


class TenCrops(Classifier):
    def __init__(self, single: Classifier) -> None:
        super().__init__(single.interface, single.run)
        self.single = _keras_only(single, "Ten-crop")

    def view(self, image: np.ndarray) -> np.ndarray:
        return ten_crops(image, self.preprocessing)

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return self.engine(len(views)).network(views)

    def engine(self, count: int) -> Engine:
        network, size, exact, _ = self.single.engine(10 * count)
        return Engine(partial(_mean_of_crops, network), max(1, size // 10), exact and partial(_mean_of_crops, exact))


def _mean_of_crops(network: Network, views: list[np.ndarray]) -> np.ndarray:
    return network(list(np.concatenate(views))).reshape(len(views), 10, -1).mean(1)


class MultiScale(Classifier):
    """The whole image at each of the paper's scales. Global pooling makes the network fully convolutional."""

    def __init__(self, single: Classifier) -> None:
        super().__init__(single.interface, single.run)
        if single.precision != "float32":
            raise UserError("Multi-scale evaluation runs in float32 only.")
        self.model = any_size(_keras_only(single, "Multi-scale").model)
        # Nearly every photo has a shape of its own, which XLA would compile anew.
        self.model.jit_compile = False
        self.batch_size = 1

    def view(self, image: np.ndarray) -> np.ndarray:
        return image

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        preprocessing = self.preprocessing
        scaled = (whole_view(views[0], preprocessing, round(side * preprocessing.side / 224)) for side in SCALES)
        return np.mean([run_batch(self.model, view[None], 1) for view in scaled], axis=0)


def _keras_only(classifier: Classifier, what: str) -> KerasClassifier:
    if not isinstance(classifier, KerasClassifier):
        raise UserError(f"{what} evaluation needs a run or pretrained weights: an export has one crop built in.")
    return classifier
