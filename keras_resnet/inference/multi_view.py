"""The paper's ways to average several views of an image."""

import numpy as np

from keras_resnet.data.views import ten_crops, whole_view
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Classifier, KerasClassifier, run_batch
from keras_resnet.models.network import any_size

# The paper's shorter sides for a crop of 224.
SCALES = (224, 256, 384, 480, 640)


class TenCrops(Classifier):
    def __init__(self, single: Classifier) -> None:
        super().__init__(single.interface, single.run)
        self.single = _keras_only(single, "Ten-crop")
        self.batch_size = max(1, single.batch_size // 10)

    def view(self, image: np.ndarray) -> np.ndarray:
        return ten_crops(image, self.preprocessing)

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        each_crop = run_batch(self.single.model, np.concatenate(views), 10 * self.batch_size)
        return each_crop.reshape(len(views), 10, -1).mean(1)


class MultiScale(Classifier):
    """The whole image at each of the paper's scales. Global pooling makes the network fully convolutional."""

    def __init__(self, single: Classifier) -> None:
        super().__init__(single.interface, single.run)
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
