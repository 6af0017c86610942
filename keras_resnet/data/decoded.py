"""Decode and resize each photo once, into a cache on disk."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from keras_resnet.config.preprocessing import Normalisation, Preprocessing
from keras_resnet.console import progress
from keras_resnet.data.dataset import Dataset, Images, Split
from keras_resnet.data.decoding import load_pixels
from keras_resnet.data.parallel import each_image
from keras_resnet.data.store import ArrayStore, cache_budget
from keras_resnet.data.views import centre_view, whole_view
from keras_resnet.errors import UnreadableImage, UserError


@dataclass(frozen=True)
class CachedViews:
    """Resized photos: from the cache as far as its budget went, from the files beyond that."""

    originals: Images
    how: Preprocessing
    shorter_side: int | None
    cache: ArrayStore

    def __len__(self) -> int:
        return len(self.originals)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.cache[index] if index < len(self.cache) else self.render(index)

    def render(self, index: int) -> np.ndarray:
        return whole_view(load_pixels(self.originals[index]), self.how, self.shorter_side)


def decode_once(data: Dataset, how: Preprocessing, folder: Path, shorter_side: int | None = None) -> Dataset:
    """Fill the cache, and leave out the files that turn out to be cut or damaged."""
    if not data.photos:
        return data
    budget = cache_budget(folder)
    splits, left_out = {}, dict(data.left_out)
    with progress("Decoding", sum(map(len, data.splits.values()))) as bar:
        for part, split in data.splits.items():
            cache = ArrayStore(folder / f"{part}.pixels", np.uint8)
            views = CachedViews(split.store, how, shorter_side if part == "train" else None, cache)
            usable = np.ones(len(split), bool)
            for index, view in enumerate(each_image(views.render, range(len(views)))):
                if isinstance(view, UnreadableImage):
                    usable[index], left_out[split.names[index]] = False, str(view)
                    view = np.empty(0, np.uint8)
                if cache.size < budget:
                    cache.append(view)
                bar.update()
            budget -= cache.size
            splits[part] = replace(split, store=views).take(usable)
    return replace(data, left_out=left_out).with_splits(**splits)


def centre_views(split: Split, how: Preprocessing) -> tuple[np.ndarray, Split]:
    """The views of the images that can be decoded, and those images' rows."""
    views = each_image(lambda index: centre_view(split.image(index), how), range(len(split)))
    usable = {index: view for index, view in enumerate(views) if not isinstance(view, UnreadableImage)}
    if not usable:
        raise UserError("None of the images could be decoded.")
    return np.stack(list(usable.values())), split.take(list(usable))


def sample_views(split: Split, how: Preprocessing, count: int) -> np.ndarray:
    return centre_views(split.sample(count), how)[0]


def measure_normalisation(split: Split, how: Preprocessing) -> Normalisation:
    pixels = sample_views(split, how, max(16, 5_000_000 // (how.height * how.width))).reshape(-1, how.channels)
    mean, deviation = pixels.mean(0), np.maximum(pixels.std(0), 1)
    return Normalisation.of({"mean": mean.round(2).tolist(), "deviation": deviation.round(2).tolist()})
