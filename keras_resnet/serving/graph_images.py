"""Decoding and resizing inside the graph, to the same pixels as `data.decoding` and `data.views`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from keras_resnet.config.preprocessing import MAX_JPEG_PIXELS, MAX_PIXELS, PAD_GREY, JpegDct, Preprocessing
from keras_resnet.data.decoding import JPEG_START

Tensor = Any
ORIENTATION_TAG = 0x0112
# A walk through more parts than this gives up, and the file is refused.
MAX_PARTS = 100_000
LUMA = (0.299, 0.587, 0.114)
KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"}
NO_EXIF = b""


class Bytes:
    """An encoded file, whose headers stock ops can read. Reading past its end gives zeros."""

    def __init__(self, content: Tensor) -> None:
        self.content = content
        self.size = tf.cast(tf.strings.length(content), tf.int64)

    def text(self, at: Tensor, length: Tensor) -> Tensor:
        at = tf.minimum(tf.cast(at, tf.int64), self.size)
        return tf.strings.substr(self.content, at, tf.cast(length, tf.int64))

    def has(self, at: Tensor, expected: bytes) -> Tensor:
        return tf.equal(self.text(at, len(expected)), expected)

    def number(self, at: Tensor, length: int, little_endian: bool = False) -> Tensor:
        kind = {1: tf.uint8, 2: tf.uint16, 4: tf.int32}[length]
        value = tf.io.decode_raw(self.text(at, length), kind, little_endian, fixed_length=length)
        return tf.cast(tf.reshape(value, []), tf.int64)

    def walk(self, start: Tensor, found: Callable[[Tensor], Tensor], length: Callable[[Tensor], Tensor]) -> Tensor:
        """Go from part to part, to the first that `found` accepts or to the file's end."""

        def goes_on(at: Tensor) -> Tensor:
            return (at < self.size) & ~found(at)

        def onward(at: Tensor) -> list[Tensor]:
            return [tf.ensure_shape(at + tf.maximum(length(at), 1), [])]

        (at,) = tf.while_loop(goes_on, onward, [tf.cast(start, tf.int64)], maximum_iterations=MAX_PARTS)
        return _require(~goes_on(at), at)


def decode(content: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Upright 8-bit RGB pixels. It fails on any file that it can't decode rightly."""
    file = Bytes(content)
    jpeg, png = partial(_jpeg, dct=preprocessing.jpeg_dct), partial(_png, pixel_range=preprocessing.pixel_range)
    readers: dict[bytes, Any] = {JPEG_START: jpeg, b"\x89PNG": png, b"RIFF": _webp, b"GIF8": _gif, b"BM": _bmp}
    matches = tf.stack([file.has(0, start) for start in readers])
    kind = _require(tf.reduce_any(matches), tf.argmax(tf.cast(matches, tf.int32), output_type=tf.int32))
    pixels, exif = tf.switch_case(kind, [lambda read=read: read(file) for read in readers.values()])
    pixels = tf.ensure_shape(pixels, [None, None, 3])
    return tf.cond(tf.equal(exif, NO_EXIF), lambda: pixels, lambda: _upright(pixels, _orientation(exif)))


def original_size(content: Tensor, pixels: Tensor) -> Tensor:
    """The upright height and width of the file that `decode` made these pixels of. A large JPEG's were halved."""
    decoded = tf.shape(pixels, tf.int64)[:2]

    def from_header() -> Tensor:
        stored = tf.image.extract_jpeg_shape(content, tf.int64)[:2]

        def upright() -> Tensor:
            return tf.where(_orientation(_jpeg_exif(Bytes(content))) > 4, stored[::-1], stored)

        return tf.cond(tf.reduce_prod(stored) <= MAX_PIXELS, lambda: decoded, upright)

    return tf.ensure_shape(tf.cond(Bytes(content).has(0, JPEG_START), from_header, lambda: decoded), [2])


def resized_sizes(sizes: Tensor, preprocessing: Preprocessing) -> Tensor:
    """`Preprocessing.resized` for each row of heights and widths."""
    covered = tf.zeros_like(sizes) + preprocessing.covered()
    if preprocessing.resize == "stretch":
        return covered
    # One side fits exactly, and the other is scaled alike.
    alike = tf.maximum(sizes * covered[:, ::-1] // tf.maximum(sizes[:, ::-1], 1), 1)
    return (tf.minimum if preprocessing.pad else tf.maximum)(alike, covered)


def view(images: Tensor, preprocessing: Preprocessing, *, exact: bool = False) -> Tensor:
    """A uint8 batch of any one size as the network's float32 input.

    `exact` rounds between the two axes, as Pillow does. It is slower, but one grey level can move a box past an IoU.
    The width goes first. Pillow 13 begins with the height where that loses over twice as many pixels.
    """
    size, wanted = tf.cast(tf.shape(images)[1:3], tf.int64), tf.constant(preprocessing.shape[:2], tf.int64)
    full = resized_sizes(size[None], preprocessing)[0]

    def scaled(batch: Tensor, made: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        options = {"scale": scale, "translation": shift, "kernel_type": KERNELS[preprocessing.interpolation]}
        return _as_8_bit(tf.raw_ops.ScaleAndTranslate(images=batch, size=tf.cast(made, tf.int32), **options))

    def resized() -> Tensor:
        if not preprocessing.antialias:
            return tf.image.resize(images, [preprocessing.height, preprocessing.width], preprocessing.interpolation)
        made = tf.minimum(full, wanted)
        margin = tf.cast(full - made, tf.float32) / 2
        scale = tf.cast(full / size, tf.float32)
        shift = -(tf.round if preprocessing.crop_rounding == "even" else tf.floor)(margin)
        if exact:
            views = images
            # The op works down the rows first, so each axis takes its turn as the rows.
            for axis, across in (1, size[0]), (0, made[1]):
                turned = tf.transpose(views, [0, 2, 1, 3])
                views = scaled(turned, [made[axis], across], [scale[axis], 1], [shift[axis], 0])
        else:
            views = scaled(images, made, scale, shift)
        if not preprocessing.pad:
            return views
        before = (wanted - made) // 2
        bars = tf.pad(tf.stack([before, wanted - made - before], 1), [[1, 1], [0, 0]])
        return tf.pad(views, bars, constant_values=PAD_GREY)

    fits = tf.reduce_all(tf.equal(size, wanted) & tf.equal(full, wanted))
    views = tf.cond(fits, lambda: tf.cast(images, tf.float32), resized)
    if images.shape[-1] == 3 and preprocessing.channels == 1:
        views = _as_8_bit(tf.reduce_sum(views * LUMA, -1, keepdims=True))
    return tf.ensure_shape(views, [None, *preprocessing.shape])


def _as_8_bit(values: Tensor) -> Tensor:
    return tf.floor(tf.clip_by_value(values, 0, 255) + 0.5)


def _within_limit(count: Tensor, content: Tensor, limit: int = MAX_PIXELS) -> Tensor:
    return _require((count > 0) & (count <= limit), content)


def _on_white(pixels: Tensor) -> Tensor:
    white = pixels.dtype.max
    alpha = tf.cast(pixels[..., 3:], tf.float32) / white
    return tf.cast(tf.cast(pixels[..., :3], tf.float32) * alpha + (white + 0.5 - white * alpha), pixels.dtype)


def _upright(pixels: Tensor, orientation: Tensor) -> Tensor:
    reversed_axes = tf.gather([[0, 0], [0, 1], [1, 1], [1, 0]], (orientation - 1) % 4)
    pixels = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
    return tf.ensure_shape(tf.reverse(pixels, tf.where(reversed_axes)[:, 0]), [None, None, 3])


def _jpeg(file: Bytes, dct: JpegDct) -> tuple[Tensor, Tensor]:
    count = tf.reduce_prod(tf.image.extract_jpeg_shape(file.content, tf.int64)[:2])
    content = _within_limit(count, file.content, MAX_JPEG_PIXELS)
    at_ratio = partial(tf.io.decode_jpeg, content, 3, dct_method=f"INTEGER_{dct.upper()}")
    return tf.cond(count <= MAX_PIXELS, lambda: at_ratio(ratio=1), lambda: at_ratio(ratio=2)), _jpeg_exif(file)


def _png(file: Bytes, pixel_range: tuple[int, int] | None) -> tuple[Tensor, Tensor]:
    content = _within_limit(file.number(16, 4) * file.number(20, 4), file.content)
    depth, colour_type = file.number(24, 1), file.number(25, 1)
    key = _png_chunk(file, b"tRNS", before=b"IDAT")
    keyed = tf.not_equal(key, b"") & (colour_type < 3)

    def colour_keyed() -> Tensor:
        pixels = tf.io.decode_png(_require(tf.equal(depth, 8), content), 3)
        clear = tf.reduce_all(tf.equal(pixels, tf.io.decode_raw(key, tf.uint8)[1::2]), -1, keepdims=True)
        return tf.where(clear, tf.constant(255, tf.uint8), pixels)

    def opaque(dtype: Any = tf.uint8) -> Tensor:
        has_alpha = (colour_type >= 4) | tf.not_equal(key, b"")
        read = partial(tf.io.decode_png, content, dtype=dtype)
        return tf.cond(has_alpha, lambda: _on_white(read(4)), lambda: read(3))

    choices, choice = [opaque, colour_keyed], tf.cast(keyed, tf.int32)
    if pixel_range:
        low, high = pixel_range
        choices.append(
            lambda: tf.cast(_as_8_bit((tf.cast(opaque(tf.uint16), tf.float32) - low) * (255 / (high - low))), tf.uint8)
        )
        choice = tf.where(tf.equal(depth, 16) & ~keyed, 2, choice)
    return tf.switch_case(choice, choices), _png_chunk(file, b"eXIf")


def _webp(file: Bytes) -> tuple[Tensor, Tensor]:
    animated = file.has(12, b"VP8X") & tf.equal(file.number(20, 1) // 2 % 2, 1)
    content = _within_limit(_webp_pixel_count(file), _require(file.has(8, b"WEBP") & ~animated, file.content))
    pixels = tf.raw_ops.DecodeImage(contents=content, channels=0, expand_animations=False)
    pixels = tf.ensure_shape(pixels, [None, None, None])
    return tf.cond(tf.shape(pixels)[-1] > 3, lambda: _on_white(pixels), lambda: pixels), _webp_exif(file)


def _gif(file: Bytes) -> tuple[Tensor, Tensor]:
    content = _within_limit(file.number(6, 2, True) * file.number(8, 2, True), _gif_first_frame(file))
    return tf.io.decode_gif(content)[0], tf.constant(NO_EXIF)


def _bmp(file: Bytes) -> tuple[Tensor, Tensor]:
    start, header, width, height, compression = (file.number(at, 4, True) for at in (10, 14, 18, 22, 30))
    bits = file.number(28, 2, True)
    # The op ignores compression and colour masks, and refuses padding after the last row.
    size = start + (bits // 8 * width + 3) // 4 * 4 * tf.abs(height)
    content = _require((header >= 40) & tf.equal(compression, 0) & (size > 0), file.text(0, size))
    content = _within_limit(width * tf.abs(height), content)

    def from_palette() -> Tensor:
        # For 8 bits the op gives the palette's indices as if they were grey.
        palette = tf.reshape(tf.io.decode_raw(file.text(14 + header, start - 14 - header), tf.uint8), [-1, 4])
        return tf.gather(palette[:, 2::-1], tf.cast(tf.io.decode_bmp(content, 3)[..., 0], tf.int32))

    return tf.cond(tf.equal(bits, 8), from_palette, lambda: tf.io.decode_bmp(content, 3)), tf.constant(NO_EXIF)


def _require(condition: Tensor, value: Tensor) -> Tensor:
    """Fail this image unless the condition holds. Whatever uses the result waits for the check."""
    with tf.control_dependencies([tf.debugging.Assert(condition, ["unsupported image"])]):
        return tf.identity(value)


def _jpeg_exif(file: Bytes) -> Tensor:
    def is_exif(at: Tensor) -> Tensor:
        return file.has(at, b"\xff\xe1") & file.has(at + 4, b"Exif\0\0")

    def length(at: Tensor) -> Tensor:
        # Decoders step over fill bytes between segments.
        is_marker = file.has(at, b"\xff") & ~file.has(at + 1, b"\xff") & ~file.has(at + 1, b"\0")
        return tf.where(is_marker, 2 + file.number(at + 2, 2), 1)

    at = file.walk(2, lambda at: is_exif(at) | file.has(at, b"\xff\xda"), length)
    return tf.where(is_exif(at), file.text(at + 10, tf.maximum(file.number(at + 2, 2) - 8, 0)), b"")


def _png_chunk(file: Bytes, kind: bytes, before: bytes = b"IEND") -> Tensor:
    at = file.walk(8, lambda at: file.has(at + 4, kind) | file.has(at + 4, before), lambda at: 12 + file.number(at, 4))
    return tf.where(file.has(at + 4, kind), file.text(at + 8, file.number(at, 4)), b"")


def _webp_exif(file: Bytes) -> Tensor:
    at = file.walk(12, lambda at: file.has(at, b"EXIF"), lambda at: 8 + (file.number(at + 4, 4, True) + 1) // 2 * 2)
    return file.text(at + 8, file.number(at + 4, 4, True))


def _webp_pixel_count(file: Bytes) -> Tensor:
    def pair(packed: Tensor, bits: int, spacing: int, plus: int) -> Tensor:
        packed = packed % 2**32
        return (packed % 2**bits + plus) * (packed // 2**spacing % 2**bits + plus)

    canvas = (file.number(24, 4, True) % 2**24 + 1) * (file.number(27, 4, True) % 2**24 + 1)
    lossless, lossy = pair(file.number(21, 4, True), 14, 14, 1), pair(file.number(26, 4, True), 14, 16, 0)
    return tf.where(file.has(12, b"VP8X"), canvas, tf.where(file.has(12, b"VP8L"), lossless, lossy))


def _orientation(exif: Tensor) -> Tensor:
    """The orientation, 1 to 8, in the first directory of an EXIF block."""
    block = Bytes(exif)
    block = Bytes(block.text(tf.where(block.has(0, b"Exif\0\0"), 6, 0), block.size))
    little = block.has(0, b"II")
    first = tf.maximum(tf.where(little, block.number(4, 4, True), block.number(4, 4)), 0)
    count = tf.where(little, block.number(first, 2, True), block.number(first, 2))
    entries = tf.io.decode_raw(block.text(first + 2, 12 * count), tf.uint8)
    fields = tf.cast(tf.reshape(entries[: tf.size(entries) // 12 * 12], [-1, 6, 2]), tf.int32)
    shorts = tf.reduce_sum(fields * tf.where(little, [1, 256], [256, 1]), -1)
    # The value is a short by the standard; some writers use a long, of which one half is zero.
    values = tf.where(tf.equal(shorts[:, 1], 4), shorts[:, 4] + shorts[:, 5], shorts[:, 4])
    value = tf.reduce_max(tf.where(tf.equal(shorts[:, 0], ORIENTATION_TAG), values, 0))
    return tf.where((little | block.has(0, b"MM")) & (value >= 1) & (value <= 8), value, 1)


def _gif_first_frame(file: Bytes) -> Tensor:
    """The first frame as a file of its own, with its transparent colour made white."""

    def after_palette(flags: Tensor, start: Tensor) -> Tensor:
        return start + tf.where(flags >= 128, 3 * tf.pow(tf.constant(2, tf.int64), flags % 8 + 1), 0)

    def after_blocks(start: Tensor) -> Tensor:
        return 1 + file.walk(start, lambda at: file.has(at, b"\0"), lambda at: 1 + file.number(at, 1))

    def extension_length(at: Tensor) -> Tensor:
        return after_blocks(at + 2) - at

    first = after_palette(file.number(10, 1), 13)
    control = file.walk(first, lambda at: file.has(at, b"!\xf9") | ~file.has(at, b"!"), extension_length)
    frame = file.walk(control, lambda at: ~file.has(at, b"!"), extension_length)
    end = after_blocks(after_palette(file.number(frame + 9, 1), frame + 10) + 1)
    single = Bytes(tf.strings.join([file.text(0, first), file.text(frame, end - frame), b";"]))

    palette = tf.where(file.number(frame + 9, 1) >= 128, first + 10, 13)
    colour = palette + 3 * file.number(control + 6, 1)
    transparent = file.has(control, b"!\xf9") & tf.equal(file.number(control + 3, 1) % 2, 1)
    transparent &= colour < tf.where(palette > 13, after_palette(file.number(frame + 9, 1), palette), first)
    whitened = tf.strings.join([single.text(0, colour), b"\xff\xff\xff", single.text(colour + 3, single.size)])
    # Decoders disagree on what surrounds a frame that doesn't fill the picture.
    fills = file.has(frame, b",\0\0\0\0") & tf.equal(file.text(frame + 5, 4), file.text(6, 4))
    return _require(fills & (end <= file.size), tf.where(transparent, whitened, single.content))
