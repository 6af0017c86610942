"""Image files to upright RGB pixels, judged by content."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from keras_resnet.config.preprocessing import MAX_JPEG_PIXELS, MAX_PIXELS, JpegDct
from keras_resnet.errors import UnreadableImage, UserError

FORMATS = ("PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
JPEG_START, TIFF_STARTS = b"\xff\xd8\xff", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_BIT_DEPTH_AT = 24
# The JPEG markers that start a frame header, and all that are followed by a length.
JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
JPEG_SEGMENTS = set(range(0xC0, 0xFF)) - set(range(0xD0, 0xDA))
SAVE_BANDS = "save the bands that you want as a grey or RGB image"


ImageSource = Path | bytes | np.ndarray


def load_pixels(source: ImageSource, jpeg_dct: JpegDct = "accurate") -> np.ndarray:
    return source if isinstance(source, np.ndarray) else decode(source, jpeg_dct)


def full_size(source: ImageSource, pixels: np.ndarray) -> tuple[int, int]:
    """The upright height and width of the image that gave these pixels. The largest JPEGs are decoded smaller."""
    if isinstance(source, np.ndarray) or 4 * pixels.shape[0] * pixels.shape[1] <= MAX_PIXELS:
        return pixels.shape[0], pixels.shape[1]
    with opened(source) as image:
        return upright_size(image)


def decode(file: Path | bytes, jpeg_dct: JpegDct = "accurate") -> np.ndarray:
    """RGB pixels of shape (height, width, 3), with transparent parts on white: uint8, or uint16 from a 16-bit file."""
    with opened(file) as image:
        return pixels_of(image, jpeg_dct)


def from_pillow(image: Image.Image) -> np.ndarray:
    """The same for a caller's own image, which is left as it is."""
    # This gives a copy with no file behind it.
    return pixels_of(ImageOps.exif_transpose(image))


@contextmanager
def opened(file: Path | bytes) -> Iterator[Image.Image]:
    """Read the header alone. Any failure, here or while decoding, becomes an `UnreadableImage`."""
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream, _open(stream) as image:
            limit = MAX_JPEG_PIXELS if image.format == "JPEG" else MAX_PIXELS
            if image.width * image.height > limit:
                raise UnreadableImage(f"{image.width}x{image.height} pixels is {_past(limit)}")
            if image.format == "TIFF":
                _refuse_extra_bands(image)
            if image.format == "PPM":
                _refuse_16_bit_ppm(image)
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(_past(MAX_PIXELS)) from None
    except FileNotFoundError:
        raise UnreadableImage("no such file") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UnreadableImage(f"cut or damaged ({' '.join(str(error).split())})") from None


def is_16_bit(image: Any) -> bool:
    if image.format == "PNG":
        return _content(image, PNG_BIT_DEPTH_AT + 1)[-1] == 16
    bits = image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0] if image.format == "TIFF" else 8
    return image.mode.startswith("I;16") or (bits == 16 and image.mode in ("RGB", "RGBA"))


def upright_size(image: Image.Image) -> tuple[int, int]:
    turned = image.format not in ("TIFF", "HEIF") and _orientation(image.info.get("exif", b"")) > 4
    return image.size if turned else (image.height, image.width)


def stored_orientation(image: Any) -> int:
    """The EXIF orientation that makes the stored pixels upright."""
    if image.format == "TIFF":
        return image.tag_v2.get(ExifTags.Base.Orientation, 1)
    return image.info.get("original_orientation") or _orientation(image.info.get("exif", b""))


def turns(orientation: int) -> tuple[bool, bool, bool]:
    """Whether an EXIF orientation transposes the stored pixels, and then mirrors them across, and down."""
    return orientation in (5, 6, 7, 8), orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def pixels_of(image: Any, jpeg_dct: JpegDct = "accurate") -> np.ndarray:
    """Decode an image that `opened` gave."""
    # Pillow turns a TIFF upright as it loads it, and libheif a HEIC photo.
    orientation = 1
    if image.format == "JPEG":
        pixels = _jpeg(image, jpeg_dct)
    elif is_16_bit(image) and image.mode in ("RGB", "RGBA"):
        # Pillow would keep only the high byte of each colour.
        import imagecodecs

        if image.format == "TIFF":
            orientation, pixels = stored_orientation(image), imagecodecs.tiff_decode(_content(image))
            planar = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
            pixels = np.moveaxis(pixels, 0, -1) if planar else pixels
        else:
            pixels = imagecodecs.png_decode(_content(image))
    elif image.mode.startswith("I;16"):
        pixels = np.asarray(image).astype(np.uint16)[..., None]
    elif image.mode in ("I", "F"):
        raise UnreadableImage("signed and 32-bit pixels have no agreed range; save it with 8 or 16 unsigned bits")
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))

    if pixels.shape[-1] in (2, 4):
        if image.format == "TIFF" and not _is_transparency(pixels[..., -1]):
            raise UnreadableImage(f"its last band is marked as alpha, but looks like a measurement; {SAVE_BANDS}")
        pixels = _on_white(pixels)
    if image.format not in ("TIFF", "HEIF"):
        orientation = _orientation(image.info.get("exif", b""))
    transposed, across, down = turns(orientation)
    pixels = (pixels.swapaxes(0, 1) if transposed else pixels)[:: -1 if down else 1, :: -1 if across else 1]
    return np.ascontiguousarray(pixels if pixels.shape[-1] == 3 else pixels.repeat(3, -1))


def _open(stream: IO[bytes]) -> Image.Image:
    start = stream.read(64)
    stream.seek(0)
    if start.startswith(JPEG_START):
        return _JpegFile(stream)
    # AVIF files can have the same major brand, and then list their own after it.
    brands = start[8 : int.from_bytes(start[:4])] if start[4:8] == b"ftyp" else b""
    if brands[:2] in (b"he", b"mi", b"ms") and b"avif" not in brands and b"avis" not in brands:
        return _open_heic(stream)
    try:
        return Image.open(stream, formats=FORMATS)
    except UnidentifiedImageError:
        if start.startswith(TIFF_STARTS):
            raise UnreadableImage(f"a TIFF that is damaged, or has bands beside grey or RGB; {SAVE_BANDS}") from None
        known = "not a JPEG, PNG, WebP, HEIC, BMP, GIF, TIFF, AVIF or PPM image"
        raise UnreadableImage(known if start else "empty file") from None


def _open_heic(stream: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        # Not an `UnreadableImage`: the file is sound, and training would go on without it.
        name = getattr(stream, "name", "An image")
        raise UserError(
            f"{name} is a HEIC photo. To read it, install keras-resnet-kit with its `heic` extra."
        ) from None
    return HeifImageFile(stream)


class _JpegFile(JpegImagePlugin.JpegImageFile):
    """Pillow's global limit refuses the largest phone photos by their header, before `draft` can scale them down."""

    def __init__(self, stream: IO[bytes]) -> None:
        stored = _read_jpeg_size(stream)
        (height, width), end = struct.unpack(">HH", stored), stream.tell()
        stream.seek(0)
        if width * height <= MAX_PIXELS:
            super().__init__(stream)
            return
        # Pillow parses a copy that claims one pixel, and later decodes the file itself.
        super().__init__(io.BytesIO(stream.read(end - len(stored)) + b"\0\1\0\1" + stream.read()[len(stored) :]))
        self.fp, self._size = stream, (width, height)
        # Older releases of Pillow repeat the size here.
        self.tile = [tile._replace(extents=tile.extents and (0, 0, width, height)) for tile in self.tile]


def _read_jpeg_size(stream: IO[bytes]) -> bytes:
    """Read up to the four bytes of the frame's height and width. Like libjpeg, this skips junk between segments."""
    previous = b""
    while byte := stream.read(1):
        if previous == b"\xff" and byte[0] in JPEG_FRAMES and len(header := stream.read(7)) == 7:
            return header[3:]
        if previous == b"\xff" and byte[0] in JPEG_SEGMENTS:
            stream.seek(max(0, int.from_bytes(stream.read(2)) - 2), io.SEEK_CUR)
        previous = byte
    raise SyntaxError("no frame header")


def _past(limit: int) -> str:
    return f"past the limit of {limit // 10**6} megapixels"


def _content(image: Any, size: int = -1) -> bytes:
    image.fp.seek(0)
    return image.fp.read(size)


def _jpeg(image: Any, dct: JpegDct) -> np.ndarray:
    ratio = 1 if image.width * image.height <= MAX_PIXELS else 2
    if dct == "fast":
        import tensorflow as tf

        try:
            return tf.io.decode_jpeg(_content(image), 3, ratio, dct_method="INTEGER_FAST").numpy()
        except tf.errors.InvalidArgumentError:
            raise UnreadableImage("cut or damaged") from None
    image.draft(None, (image.width // ratio, image.height // ratio))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _refuse_extra_bands(image: Any) -> None:
    """Pillow drops a band that isn't marked as transparency, or takes it for that. It also shows only one page."""
    bands, extras = image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1), image.tag_v2.get(ExifTags.Base.ExtraSamples, ())
    if 0 in extras or (image.mode == "RGBA" and not extras):
        raise UnreadableImage(f"has {bands} bands; {SAVE_BANDS}")
    if image.is_animated:
        size = image.size
        image.seek(1)
        # A smaller second page is a preview.
        if image.size == size:
            raise UnreadableImage(f"has {image.n_frames} pages or bands; save the one that you want")
        image.seek(0)


def _refuse_16_bit_ppm(image: Any) -> None:
    """Pillow would scale its colours to 8 bits, whatever range they use."""
    arguments = image.tile[0].args
    if image.mode == "I" or (isinstance(arguments, tuple) and arguments[-1] > 255):
        raise UnreadableImage("a PPM or PGM with more than 8 bits; save it as a 16-bit PNG")


def _is_transparency(band: np.ndarray) -> bool:
    """GDAL and tifffile mark any fourth band as alpha.

    Real alpha has large opaque areas, or is even, or fades evenly. Clear areas prove nothing: a measurement is 0 where
    it has no data.
    """
    opaque = np.iinfo(band.dtype).max
    between = np.flatnonzero((band > 0) & (band < opaque))
    if 2 * np.count_nonzero(band == opaque) >= len(between):
        return True
    sample = np.random.default_rng(0).choice(between, 2000)
    plane, values = np.c_[*np.unravel_index(sample, band.shape), np.ones(len(sample))], band.flat[sample].astype(float)
    errors = plane @ np.linalg.lstsq(plane, values, rcond=None)[0] - values
    return bool(np.abs(errors).max() <= max(1, np.ptp(values) / 100))


def _on_white(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        image = Image.fromarray(pixels)
        return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
    alpha = pixels[..., -1:] / np.float32(65535)
    return np.rint(pixels[..., :-1] * alpha + 65535 * (1 - alpha)).astype(np.uint16)


def _orientation(block: bytes) -> int:
    """From the EXIF block alone, as browsers and exports read it."""
    exif = Image.Exif()
    with suppress(SyntaxError, struct.error):
        exif.load(block)
    value = exif.get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1
