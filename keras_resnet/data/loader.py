"""Batches as a function of the seed and the step, so that a resumed run sees what an unbroken one would."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from keras_resnet.config.recipe import WHOLE_MIN_AREA
from keras_resnet.config.stored import Plan
from keras_resnet.data import augmentation
from keras_resnet.data.augmentation import Samples
from keras_resnet.data.dataset import Split
from keras_resnet.data.statistics import sample_views
from keras_resnet.data.targets import balancing_weights
from keras_resnet.data.views import bilinear, centre_view, opencv

Encode = Callable[[np.ndarray], np.ndarray]


class Batch(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Loader:
    """`encode` is the task's, and turns labels into targets. With several hosts, each makes its share of a batch."""

    def __init__(self, split: Split, encode: Encode, plan: Plan, host: int = 0, hosts: int = 1) -> None:
        self.split, self.encode, self.plan, self.host, self.hosts = split, encode, plan, host, hosts
        self.recipe = plan.recipe if split.target_type.survives_crop else plan.recipe.replace(crop="shift", shift=0)
        self._pack = split.target_type.packer(split.labels)
        own = self.recipe.batch_size // hosts
        self.share = slice(host * own, (host + 1) * own)
        self.flipped_first = np.random.default_rng([plan.seed, 1]).random(len(split)) < 0.5
        # The paper pads with zeros after it removes the mean.
        mean = plan.model.normalisation.mean
        self.fill = mean[: plan.preprocessing.channels] if self.recipe.padding == "mean" else None
        self._shuffled = (-1, split.rows)

    @classmethod
    def of(cls, other: "Loader") -> Self:
        """A loader of this kind for the same images."""
        return cls(other.split, other.encode, other.plan, other.host, other.hosts)

    def at(self, step: int) -> Batch:
        epoch, position = divmod(step, self.recipe.steps_per_epoch)
        shuffled = self._shuffled
        if shuffled[0] != epoch:
            order = np.random.default_rng([self.plan.seed, 0, epoch]).permutation(len(self.split))
            shuffled = self._shuffled = (epoch, order)
        chosen = shuffled[1][position * self.recipe.batch_size :][self.share]
        recipe, rng = self.recipe, self.draws(step)[1]
        inputs, moved = self.samples(chosen, self.split.labels[chosen], step)
        encoded = Samples(inputs, self._pack(self.encode(moved)))
        inputs, targets = augmentation.keras_layers(encoded, recipe, rng, self.split.target_type.unknown)
        if step < recipe.full_size_from:
            inputs = bilinear(inputs, *(max(1, side * 3 // 4) for side in inputs.shape[1:3]))
        return Batch(
            # Whole pixels travel as uint8. A step must see one type, and shrunk images are no whole numbers.
            np.ascontiguousarray(inputs, np.float32 if recipe.small_steps else None),
            targets,
            balancing_weights(targets, self._counts) if recipe.balance_classes else np.ones(len(chosen), np.float32),
        )

    def samples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> Samples:
        """A random view of each chosen image, and its target as that view shows it."""
        draws, rng = self.draws(step)
        flips = self.flips(chosen, step, draws[:, 0])
        if self.recipe.crop == "shift":
            return Samples(self._shifted(chosen, draws[:, 1:], flips), targets)
        preprocessing, recipe = self.plan.preprocessing, self.recipe
        views, moved = np.empty((len(chosen), *preprocessing.shape), np.uint8), targets.copy()
        for row, (own, flipped) in enumerate(zip(draws[:, 1:].tolist(), flips.tolist(), strict=True)):
            image = self.split.image(chosen[row])
            if recipe.crop == "resized" and recipe.min_area == WHOLE_MIN_AREA:
                # Arrays have no cache, in which they would be stretched or padded already.
                image = centre_view(image, preprocessing)
            crop = augmentation.CROPS[recipe.crop](image.shape, preprocessing, recipe, own)
            crop.draw(image, views[row], flipped)
            moved[row] = targets[row].moved(crop.region(image.shape, views.shape[1:]), views.shape[1:3], flipped)
        self._recolour(views, rng)
        return Samples(views, moved)

    def draws(self, step: int) -> tuple[np.ndarray, np.random.Generator]:
        """Five uniform numbers an image, drawn for the whole batch so that the number of hosts changes nothing."""
        rng = np.random.default_rng([self.plan.seed, 2, step])
        return rng.random((self.recipe.batch_size, 5))[self.share], rng

    def flips(self, chosen: np.ndarray, step: int, draws: np.ndarray) -> np.ndarray:
        """Alternating flips show each image both ways in any two epochs."""
        if self.recipe.mirroring == "random":
            return (draws < 0.5) & self.recipe.flip
        return (self.flipped_first[chosen] ^ bool(step // self.recipe.steps_per_epoch % 2)) & self.recipe.flip

    def _shifted(self, chosen: np.ndarray, draws: np.ndarray, flips: np.ndarray) -> np.ndarray:
        """Small images are cropped as a whole batch. Only targets without places are trained this way."""
        preprocessing = self.plan.preprocessing
        if (store := self.split.array_of(preprocessing.shape)) is not None:
            images = store[self.split.rows[chosen]]
        else:
            images = np.stack([centre_view(self.split.image(index), preprocessing) for index in chosen])
        images = augmentation.shift(images, self.recipe.shift, self.fill, draws)
        images[flips] = images[flips, :, ::-1]
        return images

    def _recolour(self, views: np.ndarray, rng: np.random.Generator) -> None:
        if self.recipe.crop == "zoom":
            for view, light in zip(views, rng.spawn(self.recipe.batch_size)[self.share], strict=True):
                augmentation.relight(view, light)
        if self.recipe.crop == "scale_jitter":
            strengths = rng.normal(0, augmentation.COLOUR_NOISE, (self.recipe.batch_size, views.shape[-1]))
            offsets = np.rint(255 * strengths[self.share] @ self._colour_axes).tolist()
            for view, offset in zip(views, offsets, strict=True):
                opencv().add(view, (*offset, 0, 0, 0)[:4], view)

    @cached_property
    def _colour_axes(self) -> np.ndarray:
        return augmentation.colour_axes(sample_views(self.split, self.plan.preprocessing, 64))

    @cached_property
    def _counts(self) -> np.ndarray:
        parts = np.array_split(self.split.labels, len(self.split) // 10_000 + 1)
        return np.sum([(self.encode(part) > 0).sum(0, dtype=np.float32) for part in parts], 0)
