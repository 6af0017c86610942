"""A detector's answers drawn on the user's photos."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.decoding import load_pixels
from keras_resnet.data.views import to_8_bit
from keras_resnet.errors import UnreadableImage
from keras_resnet.inference.picture_folder import PictureFolder
from keras_resnet.inference.predict import Result, failed_prediction
from keras_resnet.reports.drawing import PALETTE, Outline, resized, with_outlines
from keras_resnet.tasks import Detect, require
from keras_resnet.tasks.base import Prediction

SUFFIX, MARK = ".boxes.jpg", b"keras-resnet boxes "
SMALLEST_SIDE, LARGEST_SIDE = 480, 2048


def drawings_in(folder: Path) -> PictureFolder:
    return PictureFolder(folder, SUFFIX, MARK)


def draw(pixels: np.ndarray, prediction: Prediction, class_names: Sequence[str] = ()) -> Image.Image:
    """A class has one colour in all pictures. A server's reply lists no classes, so there its name picks that."""
    size, outlines = np.tile(pixels.shape[1::-1], 2), []
    for box, label, score in zip(prediction["boxes"], prediction["labels"], prediction["scores"], strict=True):
        number = class_names.index(label) if class_names else zlib.crc32(ascii(label).encode())
        outlines.append(Outline((box / size).tolist(), PALETTE[number % len(PALETTE)], f"{label} {score:.0%}"))
    return with_outlines(resized(pixels, SMALLEST_SIDE, LARGEST_SIDE), outlines)


def with_drawings(
    results: Iterable[Result],
    pictures: PictureFolder,
    class_names: Sequence[str] = (),
    preprocessing: Preprocessing | None = None,
) -> Iterator[Result]:
    """Each prediction with the path of its picture as "drawing"."""
    for row, task in results:
        if not task:
            yield row, task
            continue
        require(task, Detect, "--draw")
        file = Path(row["file"])
        try:
            pixels = to_8_bit(load_pixels(file), preprocessing.pixel_range if preprocessing else None)
        except UnreadableImage as error:
            yield failed_prediction(file, str(error))
        else:
            yield row | {"drawing": str(pictures.save(draw(pixels, row, class_names), file))}, task
