"""Pictures drawn on the user's photos. No file is replaced, except an earlier drawing of the same photo."""

import io
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.dataset import digest
from keras_resnet.data.decoding import load_pixels
from keras_resnet.data.parallel import each_image, in_batches
from keras_resnet.data.views import to_8_bit
from keras_resnet.errors import UnreadableImage
from keras_resnet.files import replacing
from keras_resnet.inference.predictions import Result
from keras_resnet.reports.drawing import PALETTE, Outline, resized, with_outlines
from keras_resnet.tasks import Detect, require
from keras_resnet.tasks.base import Prediction

# For each key under which a prediction names its picture: the file's suffix, and how its JPEG comment begins.
KINDS = {"explanation": (".gradcam.jpg", b"keras-resnet Grad-CAM "), "drawing": (".boxes.jpg", b"keras-resnet boxes ")}
# File systems allow 255, and a file being written has a prefix.
MAX_STEM_BYTES = 180
SMALLEST_SIDE, LARGEST_SIDE = 480, 2048


class PictureFolder:
    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.kind, (self.suffix, self.mark) = folder, kind, KINDS[kind]

    def photos_among(self, files: Sequence[Path]) -> list[Path]:
        """The folder may lie among the photos, with the pictures of an earlier call."""
        inside = self.folder.resolve()
        return [file for file in files if not (file.resolve().parent == inside and self._is_ours(file))]

    def added_to(
        self,
        results: Iterable[Result],
        preprocessing: Preprocessing | None,
        prepare: Callable[[np.ndarray, Prediction], Any],
        draw: Callable[[list[Any]], Iterable[Image.Image]] = iter,
    ) -> Iterator[Result]:
        """Each result with the path of its picture. Photos are prepared on threads, and then drawn in batches."""

        def read(result: Result) -> Any:
            if not result.task:
                raise UnreadableImage(result.line["error"])
            if self.kind == "drawing":
                # Only its reply tells a server's task.
                require(result.task, Detect, "--draw")
            pixels = load_pixels(Path(result.line["file"]), preprocessing.jpeg_dct if preprocessing else "accurate")
            return prepare(to_8_bit(pixels, preprocessing.pixel_range if preprocessing else None), result.line)

        for batch in in_batches(results, 16):
            photos = list(each_image(read, batch))
            pictures = iter(draw([photo for photo in photos if not isinstance(photo, UnreadableImage)]))
            for result, photo in zip(batch, photos, strict=True):
                file = Path(result.line["file"])
                if isinstance(photo, UnreadableImage):
                    yield Result.failed(file, photo)
                else:
                    yield result._replace(line=result.line | {self.kind: str(self.save(next(pictures), file))})

    def save(self, picture: Image.Image, photo: Path) -> Path:
        mark = self.mark + digest(os.fsencode(photo.resolve())).encode()
        path = next(each for each in self._names(photo) if not os.path.lexists(each) or _comment(each) == mark)
        # Given a real file, Pillow takes the short write of a full disk for success.
        content = io.BytesIO()
        # Thin lines keep their colour only without subsampling.
        picture.save(content, "JPEG", quality=90, subsampling=0, comment=mark)
        with replacing(path) as scratch:
            scratch.write_bytes(content.getvalue())
        return path

    def _is_ours(self, path: Path) -> bool:
        return path.name.endswith(self.suffix) and _comment(path).startswith(self.mark)

    def _names(self, photo: Path) -> Iterator[Path]:
        """The photo's name, then with its folder's name, and then with a number too."""
        longer = f"{photo.stem}-{photo.resolve().parent.name}"
        short, longer = (os.fsencode(each)[:MAX_STEM_BYTES].decode(errors="ignore") for each in (photo.stem, longer))
        stems = itertools.chain((short, longer), (f"{longer}-{number}" for number in itertools.count(2)))
        return (self.folder / f"{stem}{self.suffix}" for stem in stems)


def _comment(path: Path) -> bytes:
    with suppress(OSError), Image.open(path, formats=["JPEG"]) as image:
        return image.info.get("comment", b"")
    return b""


def draw_boxes(pixels: np.ndarray, prediction: Prediction, class_names: Sequence[str] = ()) -> Image.Image:
    """A class has one colour in all pictures. A server's reply lists no classes, so there its name picks that."""
    size, outlines = np.tile(pixels.shape[1::-1], 2), []
    for box, label, score in zip(prediction["boxes"], prediction["labels"], prediction["scores"], strict=True):
        number = class_names.index(label) if class_names else zlib.crc32(ascii(label).encode())
        outlines.append(Outline((box / size).tolist(), PALETTE[number % len(PALETTE)], f"{label} {score:.0%}"))
    return with_outlines(resized(pixels, SMALLEST_SIDE, LARGEST_SIDE), outlines)
