"""A split as a `keras.utils.PyDataset`, which `model.fit` takes on either backend."""

from typing import Any

import keras
import numpy as np

from keras_resnet.config.model import ClassNames
from keras_resnet.config.sketch import Sketch
from keras_resnet.data.cache import TemporaryFolder
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.loader import Encode, Loader
from keras_resnet.data.parallel import THREADS
from keras_resnet.data.views import centre_view


class Batches(keras.utils.PyDataset):
    """`originals` has the same images as their files, for `evaluate` and `train`. The cache lives as long as this."""

    def __init__(self, class_names: ClassNames, originals: Dataset, cache: TemporaryFolder) -> None:
        # With one worker, Keras reads on the training thread on JAX, and lets tf.data's autotuning stall on TensorFlow.
        super().__init__(workers=max(2, THREADS))
        self.class_names, self.originals, self.cache = class_names, originals, cache

    @property
    def has_unsure_labels(self) -> bool:
        return any(target.unsure for target in self.originals.splits["train"].labels)

    @property
    def trained_on(self) -> tuple[Sketch, ...]:
        """What a model that is fitted on these batches records of them."""
        return (Sketch.of_images(self.originals.splits["train"].digests),)


class TrainingBatches(Batches):
    """The loader's batches, shuffled and augmented anew for each epoch."""

    def __init__(self, loader: Loader, finish: Encode, *shared: Any) -> None:
        """`finish` gives the loader's targets the form that the user's loss takes."""
        super().__init__(*shared)
        self.loader, self.finish, self.epoch = loader, finish, 0

    @property
    def trained_on(self) -> tuple[Sketch, ...]:
        return self.class_names.interface.trained_on

    def __len__(self) -> int:
        return self.loader.recipe.steps_per_epoch

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        images, targets, weights = self.loader.at(self.epoch * len(self) + range(len(self))[index])
        pair = images, self.finish(targets)
        return (*pair, weights) if self.loader.recipe.balance_classes else pair

    def on_epoch_end(self) -> None:
        self.epoch += 1


class EvaluationBatches(Batches):
    """Every image once and in order, as `predict` and an export see it."""

    def __init__(self, split: Split, encode: Encode, batch_size: int, *shared: Any) -> None:
        super().__init__(*shared)
        self.split, self.encode, self.batch_size = split, encode, batch_size

    def __len__(self) -> int:
        return -(-len(self.split) // self.batch_size)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start, preprocessing = range(len(self))[index] * self.batch_size, self.class_names.interface.preprocessing
        rows = range(start, min(start + self.batch_size, len(self.split)))
        images = np.stack([centre_view(self.split.image(row), preprocessing) for row in rows])
        return images, self.encode(self.split.labels[rows])
