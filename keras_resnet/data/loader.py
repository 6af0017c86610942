"""Batches as a function of the seed and the step, so that a resumed run sees what an unbroken one would."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from keras_resnet.config.stored import Plan
from keras_resnet.data import augmentation
from keras_resnet.data.augmentation import Samples
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoded import sample_views
from keras_resnet.data.labels import balancing_weights
from keras_resnet.data.parallel import THREADS
from keras_resnet.data.views import centre_view


class Batch(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Loader:
    """`encode` is the task's, and turns labels into targets. With several hosts, each makes its share of a batch."""

    input_dtype: type = np.float32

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

    @classmethod
    def of(cls, other: "Loader", *, whole: bool = False) -> Self:
        """A loader of this kind for the same images. `whole` makes it give every host's share."""
        return cls(other.split, other.encode, other.plan, *(() if whole else (other.host, other.hosts)))

    def between(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, ...]]:
        return (tuple(self.at(step)) for step in range(start, stop))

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
        return Batch(np.ascontiguousarray(inputs, self.input_dtype), targets, weights)

    def samples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> Samples:
        recipe, (draws, rng) = self.recipe, self.draws(step)
        samples = Samples(self._cropped(chosen, draws[:, 1:], rng), targets)
        samples = augmentation.mirror(samples, self.flips(chosen, step, draws[:, 0]))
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

    def _cropped(self, chosen: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        preprocessing, recipe = self.plan.preprocessing, self.recipe
        if recipe.crop == "shift":
            if (store := self.split.array_of(preprocessing.shape)) is not None:
                images = store[self.split.rows[chosen]]
            else:
                images = np.stack([centre_view(self.split.image(index), preprocessing) for index in chosen])
            return augmentation.shift(images, recipe.shift, self.fill, draws)
        jitter = recipe.crop == "scale_jitter"
        crop = augmentation.scale_jitter if jitter else partial(augmentation.resized_crop, min_area=recipe.min_area)
        with ThreadPoolExecutor(THREADS) as pool:
            images = np.stack(
                list(pool.map(lambda i, own: crop(self.split.image(i), preprocessing, own), chosen, draws))
            )
        if not jitter:
            return images
        strengths = rng.normal(0, augmentation.COLOUR_NOISE, (recipe.batch_size, preprocessing.channels))[self.share]
        return images + (255 * strengths @ self._colour_axes)[:, None, None].astype(np.float32)

    @cached_property
    def _colour_axes(self) -> np.ndarray:
        return augmentation.colour_axes(sample_views(self.split, self.plan.preprocessing, 64))

    @cached_property
    def _counts(self) -> np.ndarray:
        parts = np.array_split(self.split.labels, len(self.split) // 10_000 + 1)
        return np.sum([self.encode(part).sum(0) for part in parts], 0)


class StoredLoader(Loader):
    """Inputs as they are stored, such as feature maps, changed only by mirroring."""

    def samples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> Samples:
        inputs = np.stack([self.split.image(index) for index in chosen])
        return augmentation.mirror(Samples(inputs, targets), self.flips(chosen, step, self.draws(step)[0][:, 0]))
