"""Whether an image is unlike those that a model was trained on: how near its features are to some of theirs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_resnet.data.copies import TrainingImages
from keras_resnet.data.dataset import Split
from keras_resnet.data.splitting import related_images
from keras_resnet.files import replacing

FAMILIARITY_FILE = "familiarity.npz"
# Not the nearest, because photos of one session are nearer to each other than new ones will be.
NEIGHBOUR = 10
# The share of the training data's own images that counts as unfamiliar.
FALSE_ALARMS = 0.02
REFERENCE_IMAGES, ENOUGH_FOR_THRESHOLD = 1000, 50


@dataclass(frozen=True)
class Familiarity:
    # Features of training images, as rows of length one.
    references: np.ndarray
    # An image is unfamiliar if its cosine to the reference of this rank is under the threshold.
    rank: int
    threshold: float

    @classmethod
    def fit(cls, features: np.ndarray, units: np.ndarray, unseen: np.ndarray) -> Self | None:
        """The `unseen` rows set the threshold, each without its own unit. None where there is only one unit."""
        references, others = _unit_length(features).astype(np.float16), units[unseen, None] != units
        rank = min(NEIGHBOUR, max(1, len(features) // 10), int(others.sum(1).min()))
        if not rank:
            return None
        cosines = np.where(others, _unit_length(features[unseen]) @ references.T.astype(np.float32), -1)
        threshold = np.quantile(np.sort(cosines)[:, -rank], FALSE_ALARMS, method="weibull")
        return cls(references.astype(np.float32), rank, float(threshold))

    @classmethod
    def of_splits(cls, splits: Mapping[str, Split], features_of: Callable[[Split], np.ndarray]) -> Self | None:
        train = splits["train"]
        val = splits.get("val", train.sample(0)).sample(REFERENCE_IMAGES // 3)
        images = val.followed_by(train.sample(REFERENCE_IMAGES - len(val)))
        # Training draws its own images' features together, so new images are more like the validation images.
        unseen = np.arange(len(images)) < (len(val) if len(val) >= ENOUGH_FOR_THRESHOLD else len(images))
        return cls.fit(features_of(images), related_images(images, TrainingImages())[0], unseen)

    def unfamiliar(self, features: np.ndarray) -> np.ndarray:
        return (_unit_length(features) @ self.references.T >= self.threshold).sum(1) < self.rank

    def serve(self, features: Any, references: Any) -> Any:
        """`unfamiliar` in TensorFlow. Signatures share one constant of the `references`."""
        import tensorflow as tf

        cosines = tf.matmul(tf.math.l2_normalize(features, 1), references, transpose_b=True)
        return tf.reduce_sum(tf.cast(cosines >= self.threshold, tf.int32), 1) < self.rank

    def write(self, folder: Path) -> None:
        with replacing(folder / FAMILIARITY_FILE) as path:
            np.savez(path, references=self.references.astype(np.float16), rank=self.rank, threshold=self.threshold)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / FAMILIARITY_FILE).is_file():
            return None
        with np.load(folder / FAMILIARITY_FILE) as stored:
            return cls(stored["references"].astype(np.float32), int(stored["rank"]), float(stored["threshold"]))


def _unit_length(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)
