"""Resizing and cropping for evaluation, as a `Preprocessing` record states it."""

import os
import threading
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from PIL import Image

from keras_resnet.config.preprocessing import PAD_GREY, Preprocessing

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
# Longer images lose their ends when they are kept whole, which bounds the memory of a panorama.
MAX_ASPECT = 2
_IMPORTING = threading.Lock()

# Left, top, right and bottom.
Box = tuple[float, float, float, float]


def to_8_bit(image: np.ndarray, pixel_range: tuple[int, int] | None) -> np.ndarray:
    if image.dtype != np.uint16:
        return image
    if pixel_range is None:
        return (image >> 8).astype(np.uint8)
    levels = np.interp(np.arange(65536), pixel_range, (0, 255))
    return (levels + 0.5).astype(np.uint8)[image]


def resample(
    image: np.ndarray, height: int, width: int, preprocessing: Preprocessing, box: Box | None = None
) -> np.ndarray:
    """Resize `box` of an image, and give it the record's channels."""
    image = to_8_bit(image, preprocessing.pixel_range)
    if box is None and image.shape == (height, width, preprocessing.channels):
        return image
    if not preprocessing.antialias:
        image = np.rint(bilinear(image[None], height, width)[0]).astype(np.uint8)
    picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    picture = picture.resize((width, height), FILTERS[preprocessing.interpolation], box)
    return np.asarray(picture.convert("L" if preprocessing.channels == 1 else "RGB")).reshape(height, width, -1)


def bilinear(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize a batch without antialiasing, as `tf.image.resize` does by default. Pillow can't."""
    resized = [opencv().resize(image, (width, height)) for image in images.astype(np.float32)]
    return np.reshape(resized, (len(images), height, width, -1))


@cache
def opencv() -> Any:
    """Its loader prepends to LD_LIBRARY_PATH, which is put back."""
    with _IMPORTING:
        before = os.environ.get("LD_LIBRARY_PATH")
        module = import_module("cv2")
        os.environ.pop("LD_LIBRARY_PATH", None)
        os.environ.update({} if before is None else {"LD_LIBRARY_PATH": before})
    return module


def placement(size: tuple[int, ...], preprocessing: Preprocessing) -> Box:
    """Where a picture of this size lies in its padded or stretched `centre_view`, as fractions of that."""
    wanted, made = np.array(preprocessing.shape[:2]), np.array(preprocessing.resized(*size[:2]))
    (top, left), (bottom, right) = (wanted - made) // 2 / wanted, ((wanted - made) // 2 + made) / wanted
    return float(left), float(top), float(right), float(bottom)


def centre_view(image: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """The network's input."""
    return _central(image, None, preprocessing.height, preprocessing.width, preprocessing)


def whole_view(image: np.ndarray, preprocessing: Preprocessing, side: int | None = None) -> np.ndarray:
    """The resized image before its crop. By default, its centre view is the original's. `side` sets another scale."""
    height, width = least = preprocessing.covered(side)
    if preprocessing.resize == "crop":
        # Ends go in steps of four pixels, so that the crop's offset rounds as it would have.
        sizes = zip(preprocessing.resized(image.shape[0], image.shape[1], side), least, strict=True)
        height, width = (full - max(0, full - MAX_ASPECT * needed) // 4 * 4 for full, needed in sizes)
    return _central(image, side, height, width, preprocessing)


def ten_crops(image: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """The four corners and the centre, each also mirrored, from a shorter side of 256 for a crop of 224."""
    whole = whole_view(image, preprocessing, round(preprocessing.side * 256 / 224))
    bottom, right = whole.shape[0] - preprocessing.height, whole.shape[1] - preprocessing.width
    corners = [(0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)]
    crops = np.stack(
        [whole[top : top + preprocessing.height, left : left + preprocessing.width] for top, left in corners]
    )
    return np.concatenate([crops, crops[:, :, ::-1]])


def _central(image: np.ndarray, side: int | None, height: int, width: int, preprocessing: Preprocessing) -> np.ndarray:
    """Resize, then pad or crop to this height and width. The pixels outside a crop are never made."""
    rows, columns = image.shape[:2]
    full_height, full_width = preprocessing.resized(rows, columns, side)
    if preprocessing.resize != "crop":
        view = resample(image, full_height, full_width, preprocessing)
        margins = height - full_height, width - full_width
        bars = [(margin // 2, margin - margin // 2) for margin in margins]
        return np.pad(view, [*bars, (0, 0)], constant_values=PAD_GREY) if any(margins) else view
    to_whole = round if preprocessing.crop_rounding == "even" else int
    top, left = to_whole((full_height - height) / 2), to_whole((full_width - width) / 2)
    box = (
        left * columns / full_width,
        top * rows / full_height,
        (left + width) * columns / full_width,
        (top + height) * rows / full_height,
    )
    return resample(image, height, width, preprocessing, box)


def sample_images(preprocessing: Preprocessing) -> list[np.ndarray]:
    """Smooth random pictures, to try a model on without data: one of the input's size, a wider and a taller one."""
    rng, height, width = np.random.default_rng(0), preprocessing.height, preprocessing.width
    smooth = Preprocessing(height=height, width=width, interpolation="bicubic")
    sizes = (height, width), (height + 9, 2 * width + 3), (2 * height, width + 5)
    return [resample(rng.integers(0, 256, (5, 5, 3), np.uint8), *size, smooth) for size in sizes]


def synthetic_views(preprocessing: Preprocessing) -> np.ndarray:
    return np.stack([centre_view(image, preprocessing) for image in sample_images(preprocessing)])
