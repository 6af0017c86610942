"""Batches as a function of the seed and the step, so that a resumed run sees what an unbroken one would."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from keras_resnet.config.recipe import WHOLE_MIN_AREA
from keras_resnet.config.stored import Plan
from keras_resnet.data import augmentation
from keras_resnet.data.augmentation import Samples, Window
from keras_resnet.data.boxes import most_boxes
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoded import sample_views
from keras_resnet.data.labels import balancing_weights
from keras_resnet.data.views import centre_view


class Batch(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Loader:
    """`encode` is the task's, and turns labels into targets. With several hosts, each makes its share of a batch."""

    def __init__(
        self, split: Split, encode: Callable[[np.ndarray], np.ndarray], plan: Plan, host: int = 0, hosts: int = 1
    ) -> None:
        self.split, self.encode, self.plan, self.recipe, self.host, self.hosts = (
            split,
            encode,
            plan,
            plan.recipe,
            host,
            hosts,
        )
        own = self.recipe.batch_size // hosts
        self.share = slice(host * own, (host + 1) * own)
        self.flipped_first = np.random.default_rng([plan.seed, 1]).random(len(split)) < 0.5
        # The paper pads with zeros after it removes the mean.
        self.fill = plan.normalisation.mean[: plan.preprocessing.channels] if self.recipe.padding == "mean" else None
        self._shuffled = (-1, split.rows)
        if self.recipe.crop != "shift":
            # Imported here, before any thread needs it.
            augmentation.opencv()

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
        inputs, targets = self.samples(chosen, self.encode(self.split.labels[chosen]), step)
        balanced = self.recipe.balance_classes
        weights = balancing_weights(targets, self._counts) if balanced else np.ones(len(chosen), np.float32)
        # Whole pixels travel as uint8. A step must see one type, and shrunk images are no whole numbers.
        return Batch(
            np.ascontiguousarray(inputs, np.float32 if self.recipe.small_steps and inputs.ndim == 4 else None),
            targets,
            weights,
        )

    def samples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> Samples:
        recipe, (draws, rng) = self.recipe, self.draws(step)
        flips = self.flips(chosen, step, draws[:, 0])
        if recipe.crop == "zoom":
            return self._zoomed(chosen, targets, draws[:, 1:], flips, rng)
        if recipe.crop == "shift":
            samples = augmentation.mirror(Samples(self._shifted(chosen, draws[:, 1:]), targets), flips)
        else:
            samples = Samples(self._resized(chosen, draws[:, 1:], flips, rng), targets)
        samples = augmentation.keras_layers(samples, recipe, rng)
        return augmentation.shrink(samples) if step < int(recipe.small_steps * recipe.steps) else samples

    def draws(self, step: int) -> tuple[np.ndarray, np.random.Generator]:
        """Five uniform numbers an image, drawn for the whole batch so that the number of hosts changes nothing."""
        rng = np.random.default_rng([self.plan.seed, 2, step])
        return rng.random((self.recipe.batch_size, 5))[self.share], rng

    def flips(self, chosen: np.ndarray, step: int, draws: np.ndarray) -> np.ndarray:
        """Alternating flips show each image both ways in any two epochs."""
        if self.recipe.mirroring == "random":
            return (draws < 0.5) & self.recipe.flip
        return (self.flipped_first[chosen] ^ bool(step // self.recipe.steps_per_epoch % 2)) & self.recipe.flip

    def _shifted(self, chosen: np.ndarray, draws: np.ndarray) -> np.ndarray:
        preprocessing = self.plan.preprocessing
        if (store := self.split.array_of(preprocessing.shape)) is not None:
            images = store[self.split.rows[chosen]]
        else:
            images = np.stack([centre_view(self.split.image(index), preprocessing) for index in chosen])
        return augmentation.shift(images, self.recipe.shift, self.fill, draws)

    def _resized(
        self, chosen: np.ndarray, draws: np.ndarray, flips: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        preprocessing, recipe = self.plan.preprocessing, self.recipe
        crop: Callable[..., Window] = partial(augmentation.resized_crop, min_area=recipe.min_area)
        offsets = [None] * len(chosen)
        if recipe.crop == "scale_jitter":
            strengths = rng.normal(0, augmentation.COLOUR_NOISE, (recipe.batch_size, preprocessing.channels))
            crop, offsets = augmentation.scale_jitter, np.rint(255 * strengths[self.share] @ self._colour_axes).tolist()
        views = np.empty((len(chosen), *preprocessing.shape), np.uint8)
        for view, index, own, flipped, offset in zip(
            views, chosen.tolist(), draws.tolist(), flips.tolist(), offsets, strict=True
        ):
            image = self.split.image(index)
            if recipe.min_area == WHOLE_MIN_AREA:
                # Arrays have no cache, in which they would be stretched or padded already.
                image = centre_view(image, preprocessing)
            augmentation.resize_into(view, image[crop(image.shape, preprocessing, own)], flipped, offset)
        return views

    def _zoomed(
        self, chosen: np.ndarray, targets: np.ndarray, draws: np.ndarray, flips: np.ndarray, rng: np.random.Generator
    ) -> Samples:
        views, rows, lights = [], [], rng.spawn(self.recipe.batch_size)[self.share]
        for index, boxes, own, flipped, light in zip(chosen, targets, draws, flips, lights, strict=True):
            image = self.split.image(index)
            view, moved = augmentation.zoom(image, boxes, self.plan.preprocessing, own, flipped, self.recipe.zoom)
            views.append(augmentation.relight(view, light))
            rows.append(moved.packed(self._slots))
        return Samples(np.stack(views), np.stack(rows))

    @cached_property
    def _slots(self) -> int:
        return most_boxes(self.split.labels)

    @cached_property
    def _colour_axes(self) -> np.ndarray:
        return augmentation.colour_axes(sample_views(self.split, self.plan.preprocessing, 64))

    @cached_property
    def _counts(self) -> np.ndarray:
        parts = np.array_split(self.split.labels, len(self.split) // 10_000 + 1)
        return np.sum([(self.encode(part) > 0).sum(0, dtype=np.float32) for part in parts], 0)
