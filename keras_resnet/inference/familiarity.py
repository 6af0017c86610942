"""Whether an image is unlike those that a model was trained on: its residual after their principal components."""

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
# The share of the training data's own images that counts as unfamiliar.
FALSE_ALARMS = 0.02
REFERENCE_IMAGES, ENOUGH_FOR_THRESHOLD = 1000, 50
AXES, FOLDS = 32, 10
# Exports hold the mean and the axes, so each has to stand for many images. No image may mostly explain itself.
IMAGES_PER_AXIS, GROUPS_PER_AXIS, MAX_LEVERAGE = 10, 3, 0.5


@dataclass(frozen=True)
class Familiarity:
    # Of the training images' features at unit length. The axes are orthonormal rows.
    mean: np.ndarray
    axes: np.ndarray
    # An image with a longer residual is unfamiliar.
    threshold: float

    @classmethod
    def fit(cls, features: np.ndarray, groups: np.ndarray, unseen: np.ndarray) -> Self | None:
        """The `unseen` rows set the threshold, out of fold. None where the mean would give images away."""
        rows, distinct, places = np.unique(_unit_length(features), return_index=True, return_inverse=True, axis=0)
        names, groups = np.unique(groups[distinct], return_inverse=True)
        supported = min(len(rows) // IMAGES_PER_AXIS, len(names) // GROUPS_PER_AXIS)
        if not supported:
            return None
        count, residuals = min(AXES, supported, rows.shape[1] // 2), np.zeros(len(rows))
        folds = np.random.default_rng(0).permutation(len(names))[groups] % FOLDS
        for held_out in (folds == fold for fold in np.unique(folds)):
            residuals[held_out] = _residuals(rows[held_out], *_principal_axes(rows[~held_out], count))
        threshold = np.quantile(residuals[places[unseen]], 1 - FALSE_ALARMS, method="weibull")
        return cls(*_principal_axes(rows, count), float(threshold))

    @classmethod
    def of_splits(cls, splits: Mapping[str, Split], features_of: Callable[[Split], np.ndarray]) -> Self | None:
        train = splits["train"]
        val = splits.get("val", train.sample(0)).sample(REFERENCE_IMAGES // 3)
        images = val.followed_by(train.sample(REFERENCE_IMAGES - len(val)))
        # Training draws its own images' features together, so new images are more like the validation images.
        unseen = np.arange(len(images)) < (len(val) if len(val) >= ENOUGH_FOR_THRESHOLD else len(images))
        return cls.fit(features_of(images), related_images(images, TrainingImages())[0], unseen)

    def unfamiliar(self, features: np.ndarray) -> np.ndarray:
        return _residuals(_unit_length(features), self.mean, self.axes) > self.threshold

    def serve(self, features: Any) -> Any:
        """`unfamiliar` in TensorFlow."""
        import tensorflow as tf

        centred, axes = tf.math.l2_normalize(features, 1) - self.mean, tf.constant(self.axes)
        return tf.norm(centred - tf.matmul(centred, axes, transpose_b=True) @ axes, axis=1) > self.threshold

    def write(self, folder: Path) -> None:
        with replacing(folder / FAMILIARITY_FILE) as path:
            np.savez(path, mean=self.mean, axes=self.axes, threshold=self.threshold)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / FAMILIARITY_FILE).is_file():
            return None
        with np.load(folder / FAMILIARITY_FILE) as stored:
            if "references" not in stored:
                return cls(stored["mean"], stored["axes"], float(stored["threshold"]))
            features, cosine = _unit_length(stored["references"]), float(stored["threshold"])
        # Format version 3 kept the features, but not which were copies. Those are far nearer than its threshold.
        copies = 1 - features @ features.T <= max((1 - cosine) / 10, 1e-6)
        # More than a fold of them is a class whose images are alike.
        groups = np.where(copies.mean(1) <= 1 / FOLDS, copies.argmax(1), np.arange(len(features)))
        return cls.fit(features, groups, np.ones(len(features), bool))


def _principal_axes(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the first axes. An outlier would get an axis of its own, so it is left out."""
    from sklearn.utils.extmath import randomized_svd

    while True:
        mean = rows.mean(0)
        scores, _, axes = randomized_svd(rows - mean, min(count, max(1, len(rows) // 4)), random_state=0)
        blended = np.square(scores).sum(1) <= MAX_LEVERAGE
        if blended.all() or blended.sum() < 4:
            return mean, axes if blended.all() else np.zeros_like(axes)
        rows = rows[blended]


def _residuals(rows: np.ndarray, mean: np.ndarray, axes: np.ndarray) -> np.ndarray:
    centred = rows - mean
    return np.linalg.norm(centred - centred @ axes.T @ axes, axis=1)


def _unit_length(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float32)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)
