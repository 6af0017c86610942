"""Random views for training. A crop is placed by its image's `draws`: four numbers, uniform from 0 to 1."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.views import bilinear, resample

# The paper draws the shorter side from 256 to 480 for a crop of 224.
JITTER = (256 / 224, 480 / 224)
COLOUR_NOISE = 0.1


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
        mixed = kind(strength, **options)({"images": images.astype(np.float32), "labels": targets})
        images, targets = (keras.ops.convert_to_numpy(mixed[key]) for key in ("images", "labels"))
    return Samples(images, targets)


def shift(images: np.ndarray, reach: int, fill: tuple[float, ...] | None, draws: np.ndarray) -> np.ndarray:
    """Pad by `reach` pixels and crop at a random place. Without `fill`, the padding mirrors the edge."""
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


def resized_crop(image: np.ndarray, preprocessing: Preprocessing, draws: np.ndarray, min_area: float) -> np.ndarray:
    """A part with at least this share of the area, resized to the input. Its aspect is within 4:3 of the input's."""
    area = image.shape[0] * image.shape[1] * (min_area + (1 - min_area) * draws[2])
    aspect = min(4 / 3, 1 / min_area) ** (2 * draws[3] - 1) * preprocessing.width / preprocessing.height
    return _random_box(image, math.sqrt(area / aspect), math.sqrt(area * aspect), preprocessing, draws)


def scale_jitter(image: np.ndarray, preprocessing: Preprocessing, draws: np.ndarray) -> np.ndarray:
    zoom = min(image.shape[0] / preprocessing.height, image.shape[1] / preprocessing.width) / np.interp(
        draws[2], (0, 1), JITTER
    )
    return _random_box(image, preprocessing.height * zoom, preprocessing.width * zoom, preprocessing, draws)


def colour_axes(images: np.ndarray) -> np.ndarray:
    """The principal axes of the pixels' colours as rows, each times its eigenvalue on the 0..1 scale."""
    pixels = images.reshape(-1, images.shape[-1]) / 255
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(pixels, rowvar=False)))
    return (vectors * values).T


def _random_box(
    image: np.ndarray, height: float, width: float, preprocessing: Preprocessing, draws: np.ndarray
) -> np.ndarray:
    rows, columns = image.shape[:2]
    top, left = draws[0] * max(0, rows - height), draws[1] * max(0, columns - width)
    return resample(
        image,
        preprocessing.height,
        preprocessing.width,
        preprocessing,
        (left, top, min(left + width, columns), min(top + height, rows)),
    )
