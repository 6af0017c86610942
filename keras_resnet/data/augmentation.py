"""Random views for training. A crop is placed by its image's `draws`: four numbers, uniform from 0 to 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_resnet.config.preprocessing import PAD_GREY, Preprocessing
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.targets import UNSURE, Region
from keras_resnet.data.views import opencv

# The paper draws the shorter side from 256 to 480 for a crop of 224.
JITTER = (256 / 224, 480 / 224)
COLOUR_NOISE, RELIGHTING = 0.1, 0.15

Size = tuple[int, ...]


class Samples(NamedTuple):
    """Images with their targets. A transform takes both, and gives both."""

    images: np.ndarray
    targets: np.ndarray


class Crop(NamedTuple):
    """The rows and columns of a picture that are shown, and those of the view that they fill."""

    rows: slice
    columns: slice
    view_rows: slice
    view_columns: slice

    def region(self, picture: Size, view: Size) -> Region:
        """Where the whole picture lies in the view."""
        top, bottom = _span(self.rows, self.view_rows, picture[0], view[0])
        left, right = _span(self.columns, self.view_columns, picture[1], view[1])
        return left, top, right, bottom

    def draw(self, image: np.ndarray, view: np.ndarray, mirrored: bool) -> None:
        """Fill a batch's row. OpenCV does it all without Python's lock."""
        cv2, part, place = opencv(), image[self.rows, self.columns], view[self.view_rows, self.view_columns]
        height, width, channels = place.shape
        if place.shape != view.shape:
            view[:] = PAD_GREY
        if part.shape[-1] != channels:
            part = cv2.cvtColor(part, cv2.COLOR_RGB2GRAY if channels == 1 else cv2.COLOR_GRAY2RGB)
        # Bilinear sampling misses pixels once it shrinks by more than half.
        shrinks = part.shape[0] > 2 * height or part.shape[1] > 2 * width
        cv2.resize(part, (width, height), place, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
        if mirrored:
            cv2.flip(view, 1, view)


def _span(shown: slice, filled: slice, picture: int, view: int) -> tuple[float, float]:
    scale = (filled.stop - filled.start) / (shown.stop - shown.start)
    start = filled.start - shown.start * scale
    return start / view, (start + picture * scale) / view


def resized_crop(size: Size, preprocessing: Preprocessing, recipe: Recipe, draws: Sequence[float]) -> Crop:
    """A part with at least the recipe's share of the area. Its aspect is within 4:3 of the input's."""
    area = size[0] * size[1] * (recipe.min_area + (1 - recipe.min_area) * draws[2])
    aspect = min(4 / 3, 1 / recipe.min_area) ** (2 * draws[3] - 1) * preprocessing.width / preprocessing.height
    return _filling(size, preprocessing, math.sqrt(area / aspect), math.sqrt(area * aspect), draws)


def scale_jitter(size: Size, preprocessing: Preprocessing, recipe: Recipe, draws: Sequence[float]) -> Crop:
    height, width = preprocessing.height, preprocessing.width
    scale = min(size[0] / height, size[1] / width) / (JITTER[0] + (JITTER[1] - JITTER[0]) * draws[2])
    return _filling(size, preprocessing, height * scale, width * scale, draws)


def zoom(size: Size, preprocessing: Preprocessing, recipe: Recipe, draws: Sequence[float]) -> Crop:
    """The picture anywhere in the view, up to the recipe's factor as large or as small as validation sees it."""
    height, width = preprocessing.resized(*size[:2])
    factor, aspect = recipe.zoom ** (2 * draws[2] - 1), recipe.zoom ** ((draws[3] - 0.5) / 2)
    # As shares of the picture, and of the view: the larger of the two is cut to the other.
    tall, wide = height * factor / aspect / preprocessing.height, width * factor * aspect / preprocessing.width
    return Crop(
        _placed(size[0], size[0] / tall, draws[1]),
        _placed(size[1], size[1] / wide, draws[0]),
        _placed(preprocessing.height, preprocessing.height * tall, draws[1]),
        _placed(preprocessing.width, preprocessing.width * wide, draws[0]),
    )


CROPS = {"resized": resized_crop, "scale_jitter": scale_jitter, "zoom": zoom}


def _filling(size: Size, preprocessing: Preprocessing, height: float, width: float, draws: Sequence[float]) -> Crop:
    rows, columns = _placed(size[0], height, draws[0]), _placed(size[1], width, draws[1])
    return Crop(rows, columns, slice(0, preprocessing.height), slice(0, preprocessing.width))


def _placed(side: int, wanted: float, draw: float) -> slice:
    length = min(side, max(1, round(wanted)))
    start = int(draw * (side - length + 1))
    return slice(start, start + length)


def shift(images: np.ndarray, reach: int, fill: tuple[float, ...] | None, draws: np.ndarray) -> np.ndarray:
    """Pad by `reach` pixels and crop at a random place. Without `fill`, the padding mirrors the edge."""
    if not reach:
        return images
    count, height, width, channels = images.shape
    if fill is None:
        padded = np.pad(images, [(0, 0), (reach, reach), (reach, reach), (0, 0)], "symmetric")
    else:
        padded = np.empty((count, height + 2 * reach, width + 2 * reach, channels), np.float32)
        padded[:] = fill
        padded[:, reach : reach + height, reach : reach + width] = images
    top, left = shift_offsets(reach, draws).T
    return sliding_window_view(padded, (1, height, width, channels))[np.arange(count), top, left, 0, 0]


def shift_offsets(reach: int, draws: np.ndarray) -> np.ndarray:
    """Each crop's top and left in the padded image."""
    return (draws[:, :2] * (2 * reach + 1)).astype(int)


def relight(view: np.ndarray, rng: np.random.Generator) -> None:
    """Another contrast and brightness. Hues stay, because they may be what tells the classes apart."""
    contrast, brightness = rng.uniform(1 - RELIGHTING, 1 + RELIGHTING), 128 * rng.uniform(-RELIGHTING, RELIGHTING)
    levels = np.clip((np.arange(256) - 128) * contrast + 128.5 + brightness, 0, 255).astype(np.uint8)
    opencv().LUT(view, levels, view)


def colour_axes(images: np.ndarray) -> np.ndarray:
    """The principal axes of the pixels' colours as rows, each times its eigenvalue on the 0..1 scale."""
    pixels = images.reshape(-1, images.shape[-1]) / 255
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(pixels, rowvar=False)))
    return (vectors * values).T


def keras_layers(samples: Samples, recipe: Recipe, rng: np.random.Generator, unknown: float = UNSURE) -> Samples:
    """RandAugment, then Mixup or CutMix. The layers are made anew for each batch, so no random state outlives it."""
    if not (recipe.randaugment or recipe.mixup or recipe.cutmix):
        return samples
    import keras

    images, targets = samples
    options = {"seed": int(rng.integers(1, 2**31)), "dtype": "float32", "data_format": "channels_last"}
    if recipe.randaugment:
        grey = images.shape[-1] == 1
        layer = keras.layers.RandAugment(factor=recipe.randaugment, **options)
        images = keras.ops.convert_to_numpy(layer(np.repeat(images, 3 if grey else 1, -1).astype(np.float32)))
        images = images.mean(-1, keepdims=True) if grey else images
    mixers = [(keras.layers.MixUp, recipe.mixup), (keras.layers.CutMix, recipe.cutmix)]
    if mixers := [(kind, strength) for kind, strength in mixers if strength]:
        kind, strength = mixers[rng.integers(len(mixers))]
        # A blend's target is unknown if that of either image is.
        missing = np.isclose(targets, unknown, equal_nan=True)
        labels = np.hstack([np.where(missing, 0, targets), missing])
        mixed = kind(strength, **options)({"images": images.astype(np.float32), "labels": labels})
        images, labels = (keras.ops.convert_to_numpy(mixed[key]) for key in ("images", "labels"))
        known, unsure = np.hsplit(labels, 2)
        targets = np.where(unsure > 0, unknown, known)
    return Samples(images, targets)
