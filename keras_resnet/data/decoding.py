"""Image files to upright 8-bit pixels, judged by content."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from keras_resnet.config.preprocessing import MAX_PIXELS
from keras_resnet.errors import UnreadableImage

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
TOO_LARGE = f"past the limit of {MAX_PIXELS // 10**6} megapixels"
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Our own limit is lower than the one that Pillow warns of, and refuses the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


@contextmanager
def opened(file: Path | bytes) -> Iterator[Image.Image]:
    """Read the header alone. Any failure, here or while decoding, becomes an `UnreadableImage`."""
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(f"{image.width}x{image.height} pixels is {TOO_LARGE}")
            yield image
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_LARGE) from None
    except FileNotFoundError:
        raise UnreadableImage("no such file") from None
    except UnidentifiedImageError:
        raise UnreadableImage(_not_an_image(file)) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImage(f"cut or damaged ({error})") from None


def decode(file: Path | bytes) -> np.ndarray:
    """RGB pixels of shape (height, width, 3), with transparent parts on white."""
    with opened(file) as image:
        image.load()
        # The EXIF block alone, as browsers and exports read it. Pillow turns a TIFF upright by itself.
        turn = UPRIGHT.get(_orientation(image.info.get("exif", b"")))
        colour = _to_rgb(image)
        return np.asarray(colour if turn is None else colour.transpose(turn))


def _orientation(block: bytes) -> int:
    exif = Image.Exif()
    with suppress(SyntaxError, struct.error):
        exif.load(block)
    return exif.get(ExifTags.Base.Orientation, 1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips 16-bit values to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise UnreadableImage("32-bit pixels have no agreed range; save it with 8 or 16 bits")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _not_an_image(file: Path | bytes) -> str:
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        start = stream.read(12)
    if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return "a HEIC photo; save it as JPEG"
    return "not a JPEG, PNG, WebP, BMP, GIF, TIFF or AVIF image" if start else "empty file"
