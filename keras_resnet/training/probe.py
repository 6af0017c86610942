"""Fit a network's classifier alone, from one pass over the images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import keras
import numpy as np
import safetensors.numpy

from keras_resnet.config.model import ModelInterface
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.labels import balancing_weights
from keras_resnet.data.splitting import related_images, stratified_part
from keras_resnet.files import replacing
from keras_resnet.inference.features import pooled_features
from keras_resnet.models.heads import pooled_maps
from keras_resnet.models.record import ends_in_own_classifier
from keras_resnet.tasks import ImageLevel, require, task_of
from keras_resnet.training.kept_head import KeptHead
from keras_resnet.training.ridge import PENALTIES, RidgeHead, fit_ridge

# The head's memory and time grow with the images, and more than these teach it little.
MAX_IMAGES = 20_000
# The ridge penalty, for each image, of the head under which deeper training starts.
SOFT_HEAD_PENALTY = 0.01


@dataclass(frozen=True)
class Probe:
    """The validation images and then the training images, with their features."""

    task: ImageLevel
    images: Split
    features: np.ndarray
    # True for the training images.
    training: np.ndarray
    # Copies and groups share a number. `inherited` is true where an earlier run trained on the unit.
    units: np.ndarray
    inherited: np.ndarray
    widths: list[int]
    balanced: bool
    # An earlier run's head, which the fit starts from.
    kept: KeptHead | None = None

    @classmethod
    def of(
        cls,
        model: keras.Model,
        interface: ModelInterface,
        data: Dataset,
        *,
        balanced: bool = True,
        bfloat16: bool = False,
        kept: KeptHead | None = None,
        saved: Path | None = None,
    ) -> Self:
        """The features are kept in the file `saved`, and read from there if it is for the same images."""
        train = data.splits["train"]
        val = data.splits.get("val", train.take(train.rows[:0]))
        if len(train) > MAX_IMAGES:
            train = train.take(stratified_part(train, MAX_IMAGES / len(train), 0))
        images = val.followed_by(train)
        key = hashlib.sha256(" ".join(images.digests).encode()).hexdigest()
        features = safetensors.numpy.load_file(saved).get(key) if saved and saved.exists() else None
        if features is None:
            features = pooled_features(model, interface, images, bfloat16=bfloat16)
            if saved:
                with replacing(saved) as scratch:
                    scratch.write_bytes(safetensors.numpy.save({key: features}))
        training = np.arange(len(images)) >= len(val)
        widths = [x.shape[-1] for x in pooled_maps(model)] if ends_in_own_classifier(model) else [features.shape[1]]
        units, inherited = related_images(images, data.inherited)
        return cls(
            require(task_of(interface), ImageLevel, "A linear probe"),
            images,
            features,
            training,
            units,
            inherited,
            widths,
            balanced,
            kept,
        )

    @property
    def targets(self) -> np.ndarray:
        return self.task.targets(self.images.labels)

    def soft_head(self) -> RidgeHead:
        """A head that already fits the training images would leave the layers below it no gradient."""
        return self.fit(self.training, [SOFT_HEAD_PENALTY * self.training.sum()])

    def fit(self, rows: np.ndarray, penalties: Sequence[float] = PENALTIES) -> RidgeHead:
        """On the images where `rows` is true."""
        targets = self.targets[rows]
        weights = balancing_weights(targets) if self.balanced else np.ones(len(targets))
        return fit_ridge(
            self.task,
            self.features[rows],
            targets,
            weights,
            units=self.units[rows],
            widths=self.widths,
            penalties=penalties,
            prior=self.kept.ridge_prior(self.features[rows], targets) if self.kept else None,
        )
