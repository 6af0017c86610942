"""Each batch is a function of the seed and the step alone, so a resumed run sees what an unbroken one would."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_resnet.config.stored import Plan
from keras_resnet.data import augmentation
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoded import sample_views
from keras_resnet.data.parallel import THREADS
from keras_resnet.data.views import bilinear, centre_view

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


def class_weights(labels: np.ndarray, classes: int) -> np.ndarray:
    counts = np.bincount(labels, minlength=classes)
    return len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))


class Batches:
    """Inputs, one-hot targets and weights, with the inputs as they are stored but for mirroring."""

    input_dtype: type = np.float32

    def __init__(self, split: Split, classes: int, plan: Plan, host: int = 0, hosts: int = 1) -> None:
        self.split, self.classes, self.plan, self.recipe = split, classes, plan, plan.recipe
        self.host_batch = self.recipe.batch_size // hosts
        self.share = slice(host * self.host_batch, (host + 1) * self.host_batch)
        balanced = self.recipe.balance_classes
        self.weights = (class_weights(split.labels, classes) if balanced else np.ones(classes)).astype(np.float32)
        self.flipped_first = np.random.default_rng([plan.seed, 1]).random(len(split)) < 0.5
        self._shuffled = (-1, split.rows)

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        return map(self.at, range(start, stop))

    def at(self, step: int) -> Batch:
        epoch, position = divmod(step, self.recipe.steps_per_epoch)
        shuffled = self._shuffled
        if shuffled[0] != epoch:
            order = np.random.default_rng([self.plan.seed, 0, epoch]).permutation(len(self.split))
            shuffled = self._shuffled = (epoch, order)
        chosen = shuffled[1][position * self.recipe.batch_size :][self.share]
        targets = np.zeros((len(chosen), self.classes), np.float32)
        targets[np.arange(len(chosen)), self.split.labels[chosen]] = 1
        inputs, targets = self.examples(chosen, targets, step)
        return np.ascontiguousarray(inputs, self.input_dtype), targets, targets @ self.weights

    def examples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.stack([self.split.image(index) for index in chosen])
        self._mirror(inputs, chosen, step)
        return inputs, targets

    def _mirror(self, images: np.ndarray, chosen: np.ndarray, step: int, draws: np.ndarray | None = None) -> None:
        """At random by `draws` for the paper, else by turns, which shows each image both ways in any two epochs."""
        if self.recipe.flip:
            odd_epoch = bool(step // self.recipe.steps_per_epoch % 2)
            by_turns = self.flipped_first[chosen] ^ odd_epoch
            flipped = draws < 0.5 if draws is not None and self.recipe.name == "paper" else by_turns
            images[flipped] = images[flipped, :, ::-1]


class AugmentedBatches(Batches):
    def __init__(self, split: Split, classes: int, plan: Plan, host: int = 0, hosts: int = 1) -> None:
        super().__init__(split, classes, plan, host, hosts)
        # The paper pads with zeros after it removes the mean.
        self.fill = plan.normalisation.mean[: plan.preprocessing.channels] if self.recipe.name == "paper" else None
        if self.recipe.crop == "scale_jitter":
            self.colour_axes = augmentation.colour_axes(sample_views(split, plan.preprocessing, 64))

    def examples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        recipe, (draws, rng) = self.recipe, self._draws(step)
        images = self._cropped(chosen, draws[:, 1:], rng)
        self._mirror(images, chosen, step, draws[:, 0])
        images, targets = self._mixed(images, targets, rng)
        if step < int(recipe.small_steps * recipe.steps):
            size = [max(1, side * 3 // 4) for side in images.shape[1:3]]
            images = bilinear(images, *size)
        return images, targets

    def _draws(self, step: int) -> tuple[np.ndarray, np.random.Generator]:
        """Drawn for the whole batch, so that an image's view doesn't depend on the number of hosts."""
        rng = np.random.default_rng([self.plan.seed, 2, step])
        return rng.random((self.recipe.batch_size, 5))[self.share], rng

    def _cropped(self, chosen: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        how = self.plan.preprocessing
        if self.recipe.crop == "shift":
            if (store := self.split.array_of(how.shape)) is not None:
                images = store[self.split.rows[chosen]]
            else:
                images = np.stack([centre_view(self.split.image(index), how) for index in chosen])
            return augmentation.shift(images, self.recipe.shift, self.fill, draws)
        jitter = self.recipe.crop == "scale_jitter"
        crop = (
            augmentation.scale_jitter if jitter else partial(augmentation.resized_crop, min_area=self.recipe.min_area)
        )
        with ThreadPoolExecutor(THREADS) as pool:
            images = np.stack(list(pool.map(lambda index, own: crop(self.split.image(index), how, own), chosen, draws)))
        if not jitter:
            return images
        strengths = rng.normal(0, augmentation.COLOUR_NOISE, (self.recipe.batch_size, how.channels))[self.share]
        return images + (255 * strengths @ self.colour_axes)[:, None, None].astype(np.float32)

    def _mixed(self, images: Any, targets: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Keras's own layers, made anew for each batch so that no random state outlives it."""
        recipe = self.recipe
        options = {"seed": int(rng.integers(1, 2**31)), "dtype": "float32", "data_format": "channels_last"}
        if recipe.randaugment:
            grey = images.shape[-1] == 1
            layer = keras.layers.RandAugment(factor=recipe.randaugment, **options)
            images = keras.ops.convert_to_numpy(layer(np.repeat(images, 3 if grey else 1, -1).astype(np.float32)))
            images = images.mean(-1, keepdims=True) if grey else images
        mixers = [(keras.layers.MixUp, recipe.mixup), (keras.layers.CutMix, recipe.cutmix)]
        if mixers := [(kind, strength) for kind, strength in mixers if strength]:
            kind, strength = mixers[rng.integers(len(mixers))]
            mixed = kind(strength, **options)({"images": images.astype(np.float32), "labels": targets})
            images, targets = (keras.ops.convert_to_numpy(mixed[key]) for key in ("images", "labels"))
        return images, targets
