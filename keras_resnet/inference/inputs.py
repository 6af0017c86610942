"""The forms in which `Classifier.predict` takes images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from keras_resnet.data.readers.streams import is_stream
from keras_resnet.data.readers.walking import files_under, is_image
from keras_resnet.errors import UserError

OneOrMore = str | os.PathLike[str] | Image.Image | Sequence[Any]


def listed(images: OneOrMore) -> list[Any]:
    """One item for each image. A folder stands for the images under it, in sorted order."""
    found: list[Any] = []
    for image in [images] if isinstance(images, str | os.PathLike | Image.Image) else images:
        if isinstance(image, tuple | dict) and is_stream(images):
            raise UserError(
                "predict takes images, and this data set has labels too. Give its files or pixels, a split from "
                "kr.dataset, or score it with kr.evaluate."
            )
        if isinstance(image, Image.Image):
            # Pillow reads lazily, and two threads must not load one image.
            image.load()
        if isinstance(image, str | os.PathLike) and Path(image).is_dir():
            if not (files := list(filter(is_image, files_under(Path(image))))):
                raise UserError(f"There are no images in {image}.")
            found += files
        else:
            found.append(image)
    return found


def file_of(image: Any) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None
