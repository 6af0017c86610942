"""Decode and resize each photo once, into a cache on disk."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from keras_resnet.config.preprocessing import Normalisation, Preprocessing
from keras_resnet.console import progress, tracked
from keras_resnet.data.boxes import Boxes
from keras_resnet.data.copies import SIGNATURE, array_signatures, read_signed
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.parallel import each_image
from keras_resnet.data.store import ArrayStore, cache_budget
from keras_resnet.data.views import centre_view, resample, whole_view
from keras_resnet.errors import UnreadableImage, UserError

RANGE_IMAGES, STRAY_PIXELS = 1000, 0.001


@dataclass(frozen=True)
class CachedViews:
    """Resized photos: from the cache as far as its budget went, from the files beyond that."""

    originals: Split
    preprocessing: Preprocessing
    shorter_side: int | None
    cache: ArrayStore

    def __len__(self) -> int:
        return len(self.originals)

    def __getitem__(self, index: int) -> np.ndarray:
        if index < len(self.cache):
            return self.cache[index]
        return self._render(self.originals.image(index))

    def render_signed(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pixels, signature = read_signed(self.originals.source(index))
        return self._render(pixels), signature

    def _render(self, pixels: np.ndarray) -> np.ndarray:
        if isinstance(self.originals.labels[0], Boxes):
            # Boxes are fractions of their picture, which therefore gets no bars yet.
            return resample(pixels, *self.preprocessing.resized(*pixels.shape[:2]), self.preprocessing)
        return whole_view(pixels, self.preprocessing, self.shorter_side)


def decode_once(data: Dataset, preprocessing: Preprocessing, folder: Path, shorter_side: int | None = None) -> Dataset:
    """Fill the cache, take each image's signature, and leave out the files that turn out to be cut or damaged."""
    data = replace(data, preprocessing=preprocessing)
    if all(isinstance(split.store, np.ndarray) for split in data.splits.values()):
        return data.with_splits(**{part: signed(split) for part, split in data.splits.items()})
    budget = cache_budget(folder)
    splits, left_out, unreadable = {}, dict(data.left_out), dict(data.unreadable)
    with progress("Decoding", sum(map(len, data.splits.values()))) as bar:
        for part, split in data.splits.items():
            cache = ArrayStore(folder / f"{part}.pixels", np.uint8)
            views = CachedViews(split, preprocessing, shorter_side if part == "train" else None, cache)
            usable, signatures = np.ones(len(split), bool), np.zeros(len(split), SIGNATURE)
            for index, result in enumerate(each_image(views.render_signed, range(len(split)))):
                if isinstance(result, UnreadableImage):
                    name, view = split.names[index], np.empty(0, np.uint8)
                    usable[index], left_out[name] = False, str(result)
                    unreadable |= dict.fromkeys(split.labels[index], name)
                else:
                    view, signatures[index] = result
                if cache.size < budget:
                    cache.append(view)
                bar.update()
            budget -= cache.size
            splits[part] = replace(split, store=views, rows=np.arange(len(split)), store_signatures=signatures).take(
                usable
            )
    return replace(data, deep=False, left_out=left_out, unreadable=unreadable).with_splits(**splits)


def signed(split: Split) -> Split:
    """The rows that can be decoded, with their signatures."""
    if isinstance(split.store, np.ndarray):
        return replace(split, store_signatures=array_signatures(split.store))
    usable, signatures = np.zeros(len(split), bool), np.zeros(len(split.store), SIGNATURE)
    results = each_image(lambda index: read_signed(split.source(index))[1], range(len(split)))
    for index, found in enumerate(tracked("Taking thumbnails", results, len(split))):
        if not isinstance(found, UnreadableImage):
            usable[index], signatures[split.rows[index]] = True, found
    return replace(split, store_signatures=signatures).take(usable)


def measure_pixel_range(split: Split) -> tuple[int, int] | None:
    """One range for all the 16-bit images. Dead pixels, saturated ones and no-data fill don't widen it much."""

    def limits(index: int) -> np.ndarray | None:
        if (image := sample.image(index)).dtype != np.uint16:
            return None
        values = image[:: 1 + image.shape[0] // 512, :: 1 + image.shape[1] // 512].ravel()
        measured = values[(values > 0) & (values < 65535)]
        usual = np.quantile(measured, (STRAY_PIXELS, 1 - STRAY_PIXELS)) if measured.size else (np.nan, np.nan)
        return np.array([image.min(), *usual, image.max()])

    sample = split.sample(RANGE_IMAGES)
    measured = tracked("Measuring the 16-bit range", each_image(limits, range(len(sample))), len(sample))
    found = np.array([each for each in measured if isinstance(each, np.ndarray)])
    if not found.size or np.isnan(found[:, 1]).all():
        return None
    low, high = np.nanmin(found[:, 1]), np.nanmax(found[:, 2])
    margin = (high - low) / 4 if high > low else 65535
    low, high = int(max(found[:, 0].min(), low - margin)), int(min(found[:, 3].max(), high + margin))
    return (low, high) if low < high else None


def centre_views(split: Split, preprocessing: Preprocessing) -> tuple[np.ndarray, Split]:
    """The views of the images that can be decoded, and those images' rows."""
    views = each_image(lambda index: centre_view(split.image(index), preprocessing), range(len(split)))
    views = tracked("Reading images", views, len(split))
    usable = {index: view for index, view in enumerate(views) if not isinstance(view, UnreadableImage)}
    if not usable:
        raise UserError("None of the images could be decoded.")
    return np.stack(list(usable.values())), split.take(list(usable))


def sample_views(split: Split, preprocessing: Preprocessing, count: int) -> np.ndarray:
    return centre_views(split.sample(count), preprocessing)[0]


def measure_normalisation(split: Split, preprocessing: Preprocessing) -> Normalisation:
    pixels = sample_views(
        split, preprocessing, max(16, 5_000_000 // (preprocessing.height * preprocessing.width))
    ).reshape(-1, preprocessing.channels)
    mean, deviation = pixels.mean(0), np.maximum(pixels.std(0), 1)
    return Normalisation.of({"mean": mean.round(2).tolist(), "deviation": deviation.round(2).tolist()})
