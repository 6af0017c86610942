"""Random views for training. A crop is placed by its image's `draws`: four numbers, uniform from 0 to 1."""

import math
import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_resnet.config.preprocessing import PAD_GREY, Preprocessing
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.boxes import Boxes, placement
from keras_resnet.data.labels import UNSURE
from keras_resnet.data.views import bilinear

# The paper draws the shorter side from 256 to 480 for a crop of 224.
JITTER = (256 / 224, 480 / 224)
COLOUR_NOISE, RELIGHTING = 0.1, 0.15

Size = tuple[int, ...]
# The rows and columns of a crop.
Window = tuple[slice, slice]


class Samples(NamedTuple):
    """Images with their targets. A transform takes both, and gives both."""

    images: np.ndarray
    targets: np.ndarray


def mirror(samples: Samples, flipped: np.ndarray) -> Samples:
    samples.images[flipped] = samples.images[flipped, :, ::-1]
    return samples


def shrink(samples: Samples) -> Samples:
    """To three quarters of the size."""
    height, width = (max(1, side * 3 // 4) for side in samples.images.shape[1:3])
    return Samples(bilinear(samples.images, height, width), samples.targets)


def keras_layers(samples: Samples, recipe: Recipe, rng: np.random.Generator) -> Samples:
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
        # A blend's label is unsure if that of either image is.
        labels = np.hstack([np.maximum(targets, 0), targets == UNSURE])
        mixed = kind(strength, **options)({"images": images.astype(np.float32), "labels": labels})
        images, labels = (keras.ops.convert_to_numpy(mixed[key]) for key in ("images", "labels"))
        known, unsure = np.hsplit(labels, 2)
        targets = np.where(unsure > 0, UNSURE, known)
    return Samples(images, targets)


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


def resized_crop(size: Size, preprocessing: Preprocessing, draws: Sequence[float], min_area: float) -> Window:
    """A part with at least this share of the area. Its aspect is within 4:3 of the input's."""
    area = size[0] * size[1] * (min_area + (1 - min_area) * draws[2])
    aspect = min(4 / 3, 1 / min_area) ** (2 * draws[3] - 1) * preprocessing.width / preprocessing.height
    return _placed(size, math.sqrt(area / aspect), math.sqrt(area * aspect), draws)


def scale_jitter(size: Size, preprocessing: Preprocessing, draws: Sequence[float]) -> Window:
    height, width = preprocessing.height, preprocessing.width
    zoom = min(size[0] / height, size[1] / width) / (JITTER[0] + (JITTER[1] - JITTER[0]) * draws[2])
    return _placed(size, height * zoom, width * zoom, draws)


def resize_into(view: np.ndarray, part: np.ndarray, flipped: bool, offsets: Sequence[float] | None) -> None:
    """Fill a batch's row, and add `offsets` to its channels. OpenCV does it all without Python's lock."""
    cv2, (height, width, channels) = opencv(), view.shape
    if part.shape[-1] != channels:
        part = cv2.cvtColor(part, cv2.COLOR_RGB2GRAY if channels == 1 else cv2.COLOR_GRAY2RGB)
    # Bilinear sampling misses pixels once it shrinks by more than half.
    shrinks = part.shape[0] > 2 * height or part.shape[1] > 2 * width
    cv2.resize(part, (width, height), view, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
    if flipped:
        cv2.flip(view, 1, view)
    if offsets is not None:
        cv2.add(view, (*offsets, 0, 0, 0)[:4], view)


def zoom(
    image: np.ndarray, boxes: Boxes, preprocessing: Preprocessing, draws: Sequence[float], flipped: bool, reach: float
) -> tuple[np.ndarray, Boxes]:
    """The picture at a random place in a view, up to `reach` times as large or as small as validation sees it."""
    size, (left, top, right, bottom) = preprocessing.shape[:2], placement(boxes.size, preprocessing)
    aspect = reach ** ((draws[3] - 0.5) / 2)
    extent = np.array([(right - left) * aspect, (bottom - top) / aspect]) * reach ** (2 * draws[2] - 1)
    start = np.array(draws[:2]) * (1 - extent)
    scale = extent * size[::-1] / image.shape[1::-1]
    # OpenCV counts from the pixels' centres, and boxes from their edges.
    matrix = np.column_stack([np.diag(scale), start * size[::-1] + (scale - 1) / 2])
    view = opencv().warpAffine(image, matrix, size[::-1], borderValue=(PAD_GREY,) * 3).reshape(preprocessing.shape)
    boxes = boxes.into((*start, *(start + extent)), size)
    return (view[:, ::-1], boxes.mirrored()) if flipped else (view, boxes)


def relight(view: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Another contrast and brightness. Hues stay, because they may be what tells the classes apart."""
    contrast, brightness = rng.uniform(1 - RELIGHTING, 1 + RELIGHTING), 128 * rng.uniform(-RELIGHTING, RELIGHTING)
    levels = np.clip((np.arange(256) - 128) * contrast + 128.5 + brightness, 0, 255).astype(np.uint8)
    return opencv().LUT(view, levels).reshape(view.shape)


def colour_axes(images: np.ndarray) -> np.ndarray:
    """The principal axes of the pixels' colours as rows, each times its eigenvalue on the 0..1 scale."""
    pixels = images.reshape(-1, images.shape[-1]) / 255
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(pixels, rowvar=False)))
    return (vectors * values).T


def _placed(size: Size, height: float, width: float, draws: Sequence[float]) -> Window:
    rows, columns = min(size[0], max(1, round(height))), min(size[1], max(1, round(width)))
    top, left = int(draws[0] * (size[0] - rows + 1)), int(draws[1] * (size[1] - columns + 1))
    return slice(top, top + rows), slice(left, left + columns)


@cache
def opencv() -> Any:
    """Its loader prepends to LD_LIBRARY_PATH, which is put back."""
    before = os.environ.get("LD_LIBRARY_PATH")
    module = import_module("cv2")
    os.environ.pop("LD_LIBRARY_PATH", None)
    os.environ.update({} if before is None else {"LD_LIBRARY_PATH": before})
    return module
