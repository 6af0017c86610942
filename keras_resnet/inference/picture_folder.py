"""A folder of pictures drawn on the user's photos. No file is replaced, except an earlier drawing of the same photo."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from keras_resnet.data.dataset import digest
from keras_resnet.files import replacing

# File systems allow 255, and a file being written has a prefix.
MAX_STEM_BYTES = 180


@dataclass(frozen=True)
class PictureFolder:
    folder: Path
    suffix: str
    # A picture's JPEG comment is this and a digest of its photo's path.
    mark: bytes

    def photos_among(self, files: Sequence[Path]) -> list[Path]:
        """The folder may lie among the photos, with the pictures of an earlier call."""
        inside = self.folder.resolve()
        return [file for file in files if not (file.resolve().parent == inside and self._is_ours(file))]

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
