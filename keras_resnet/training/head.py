"""Fit a network's head by ridge regression, and keep the fine-tuning after it only if that does better.

`train` runs `Probe` and `Baseline` on its own network, and `kr.fit_head` and `kr.FineTuning` on the user's.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import keras
import numpy as np
import safetensors.numpy

from keras_resnet.config.model import ModelInterface
from keras_resnet.console import note
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.splitting import related_images, stratified_part
from keras_resnet.data.targets import balancing_weights
from keras_resnet.files import replacing
from keras_resnet.inference.predictor import pooled_features
from keras_resnet.models.heads import pooled_maps
from keras_resnet.models.introspection import ends_in_own_classifier, last_dense
from keras_resnet.tasks import ImageLabels, ImageLevel, require, task_of
from keras_resnet.training.history import in_words
from keras_resnet.training.initialization import CarriedHead
from keras_resnet.training.ridge import PENALTIES, RidgeHead, fit_ridge

# The head's memory and time grow with the images, and more than these teach it little.
MAX_IMAGES = 20_000
# The ridge penalty, for each image, of the head from which fine-tuning restarts.
RESTART_PENALTY = 0.01
TEMPERATURES = np.geomspace(1 / 16, 16, 65)
DECIDING_LOSS = "val_calibrated_loss"
# Fine-tuning is kept if it lowers a cross-entropy by this many nats, or any other loss by this share.
LEAST_NATS, LEAST_SHARE = 0.002, 0.01


@dataclass(frozen=True)
class Probe:
    """A linear probe: the validation images and then the training images, with their features."""

    task: ImageLevel
    images: Split
    features: np.ndarray
    # True for the training images.
    training: np.ndarray
    # Copies and related images share a number. `inherited` is true where an earlier run trained on the group.
    groups: np.ndarray
    inherited: np.ndarray
    widths: list[int]
    balanced: bool
    carried: CarriedHead | None

    @classmethod
    def of(
        cls,
        model: keras.Model,
        interface: ModelInterface,
        data: Dataset,
        *,
        balanced: bool = True,
        bfloat16: bool = False,
        carried: CarriedHead | None = None,
        saved: Path | None = None,
        most: int = MAX_IMAGES,
    ) -> Self:
        """The features are kept in the file `saved`, and read from there if it is for the same images."""
        task, train = require(task_of(interface), ImageLevel, "A ridge head"), data.splits["train"]
        val = data.splits.get("val", train.take(train.rows[:0]))
        if len(train) > most:
            train = train.take(stratified_part(train, most / len(train), 0))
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
        groups, inherited = related_images(images, data.inherited)
        return cls(task, images, features, training, groups, inherited, widths, balanced, carried)

    @property
    def targets(self) -> np.ndarray:
        return self.task.targets(self.images.labels)

    def fit(self, rows: np.ndarray, penalties: Sequence[float] = PENALTIES) -> RidgeHead:
        """On the images where `rows` is true."""
        features, targets = self.features[rows], self.targets[rows]
        weights = _image_weights(self.task, targets, self.balanced)
        prior = self.carried.ridge_prior(features, targets) if self.carried else None
        groups = self.groups[rows]
        return fit_ridge(
            self.task, features, targets, weights, groups=groups, widths=self.widths, penalties=penalties, prior=prior
        )

    def fit_into(self, model: keras.Model, *, with_val: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Set the model's head. Give each image's logits from a fit without it, and which images now validate."""
        head = self.fit(rows := self.training | with_val)
        set_head(model, self.task, head.kernel, head.bias)
        logits = head.logits(self.features)
        logits[rows] = head.out_of_fold
        return logits, ~(self.training & self.inherited) if with_val else ~self.training

    def metrics(self, logits: np.ndarray, validating: np.ndarray) -> dict[str, float]:
        """For what `fit_into` gives, under the names that an epoch's have."""
        answers, targets = self.task.activate(logits), self.targets
        metrics: dict[str, float] = {}
        for prefix, rows in ("", self.training), ("val_", validating):
            scores = self.task.epoch_metrics(answers[rows], targets[rows]) if rows.any() else {}
            metrics |= {prefix + name: value for name, value in scores.items()}
        return metrics

    def restart_head(self) -> RidgeHead:
        """Strongly regularised: a head that fits the training images would leave the layers below it no gradient."""
        return self.fit(self.training, [RESTART_PENALTY * self.training.sum()])


def _image_weights(task: ImageLevel, targets: np.ndarray, balanced: bool) -> np.ndarray:
    return balancing_weights(targets) if balanced and isinstance(task, ImageLabels) else np.ones(len(targets))


def logit_units(model: keras.Model, task: ImageLevel) -> tuple[np.ndarray, np.ndarray]:
    """The scale and offset from the last Dense layer's output to the task's logits. In our networks, 1 and 0."""
    scale, offset = last_dense(model).rescaling
    if isinstance(task, ImageLabels):
        return scale, offset
    at_zero, at_one = task.logits(np.outer([0, 1], np.ones(len(task.class_names))) * scale + offset)
    return at_one - at_zero, at_zero


def get_head(model: keras.Model, task: ImageLevel) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and bias from the model's features to the task's logits."""
    (kernel, bias), (scale, offset) = last_dense(model).layer.get_weights(), logit_units(model, task)
    return kernel * scale, bias * scale + offset


def set_head(model: keras.Model, task: ImageLevel, kernel: np.ndarray, bias: np.ndarray) -> None:
    scale, offset = logit_units(model, task)
    last_dense(model).layer.set_weights([np.float32(kernel / scale), np.float32((bias - offset) / scale)])


class Baseline:
    """A model's weights before fine-tuning, and the figures on the validation images that it must beat."""

    def __init__(
        self,
        model: keras.Model,
        task: ImageLevel,
        val: Split,
        answers: np.ndarray,
        *,
        balanced: bool = True,
        metric: str | None = None,
    ) -> None:
        """With a `metric`, that decides, and the loss only in a draw."""
        self.model, self.task, self.metric, self.targets = model, task, metric, task.targets(val.labels)
        self.image_weights = _image_weights(task, self.targets, balanced)
        self.weights, self.before = model.get_weights(), self.figures(answers)
        note(f"To be kept, fine-tuning must beat this on the {len(val)} validation images: {in_words(self.before)}")

    def figures(self, answers: np.ndarray) -> dict[str, float]:
        """Under their names in the log."""
        scores = {f"val_{self.metric}": self.task.measure(answers, self.targets, self.metric)} if self.metric else {}
        return {DECIDING_LOSS: self._calibrated(answers)[0]} | scores

    def keep_better(self, answers: np.ndarray) -> tuple[bool, str]:
        """Calibrate the model, or put the old weights back. Give whether the new ones stay, and a sentence on why."""
        before, after, name = self.before, self.figures(answers), f"val_{self.metric}"
        if self.metric and before[name] != after[name]:
            kept = self.task.metrics[self.metric].sign * (after[name] - before[name]) > 0
        else:
            name = DECIDING_LOSS
            least = LEAST_NATS if isinstance(self.task, ImageLabels) else LEAST_SHARE * before[name]
            kept = before[name] - after[name] > least
        change = f"{name} ({before[name]:.4f} to {after[name]:.4f})"
        if not kept:
            self.model.set_weights(self.weights)
            return False, f"Fine-tuning did not clearly improve {change}, so it is discarded."
        temperature = self._calibrated(answers)[1]
        set_head(self.model, self.task, *(weight / temperature for weight in get_head(self.model, self.task)))
        return True, f"Fine-tuning improved {change}."

    def _calibrated(self, answers: np.ndarray) -> tuple[float, float]:
        """The loss at the best temperature, which forgives label smoothing, and that temperature."""
        task, logits = self.task, self.task.logits(answers)
        temperatures = TEMPERATURES if isinstance(task, ImageLabels) else np.ones(1)
        each = (task.losses(task.activate(logits / temperature), self.targets) for temperature in temperatures)
        losses = [np.nanmean(self.image_weights * one) for one in each]
        return float(min(losses)), float(temperatures[np.argmin(losses)])
