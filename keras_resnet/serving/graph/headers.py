"""Read sizes, orientation and palettes out of image files, with stock TensorFlow ops."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Tensor = Any
ORIENTATION_TAG = 0x0112
# A walk through more parts than this gives up, and the file is refused.
MAX_PARTS = 100_000


class Bytes:
    """An encoded file. Reading past its end gives zeros."""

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
        return require(~goes_on(at), at)


def require(condition: Tensor, value: Tensor) -> Tensor:
    """Fail this image unless the condition holds. Whatever uses the result waits for the check."""
    with tf.control_dependencies([tf.debugging.Assert(condition, ["unsupported image"])]):
        return tf.identity(value)


def jpeg_exif(file: Bytes) -> Tensor:
    def is_exif(at: Tensor) -> Tensor:
        return file.has(at, b"\xff\xe1") & file.has(at + 4, b"Exif\0\0")

    def length(at: Tensor) -> Tensor:
        # Decoders step over fill bytes between segments.
        is_marker = file.has(at, b"\xff") & ~file.has(at + 1, b"\xff") & ~file.has(at + 1, b"\0")
        return tf.where(is_marker, 2 + file.number(at + 2, 2), 1)

    at = file.walk(2, lambda at: is_exif(at) | file.has(at, b"\xff\xda"), length)
    return tf.where(is_exif(at), file.text(at + 10, tf.maximum(file.number(at + 2, 2) - 8, 0)), b"")


def png_chunk(file: Bytes, kind: bytes, before: bytes = b"IEND") -> Tensor:
    at = file.walk(8, lambda at: file.has(at + 4, kind) | file.has(at + 4, before), lambda at: 12 + file.number(at, 4))
    return tf.where(file.has(at + 4, kind), file.text(at + 8, file.number(at, 4)), b"")


def webp_exif(file: Bytes) -> Tensor:
    at = file.walk(12, lambda at: file.has(at, b"EXIF"), lambda at: 8 + (file.number(at + 4, 4, True) + 1) // 2 * 2)
    return file.text(at + 8, file.number(at + 4, 4, True))


def webp_pixel_count(file: Bytes) -> Tensor:
    def pair(packed: Tensor, bits: int, spacing: int, plus: int) -> Tensor:
        packed = packed % 2**32
        return (packed % 2**bits + plus) * (packed // 2**spacing % 2**bits + plus)

    canvas = (file.number(24, 4, True) % 2**24 + 1) * (file.number(27, 4, True) % 2**24 + 1)
    lossless, lossy = pair(file.number(21, 4, True), 14, 14, 1), pair(file.number(26, 4, True), 14, 16, 0)
    return tf.where(file.has(12, b"VP8X"), canvas, tf.where(file.has(12, b"VP8L"), lossless, lossy))


def orientation(exif: Tensor) -> Tensor:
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


def gif_first_frame(file: Bytes) -> Tensor:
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
    return require(fills & (end <= file.size), tf.where(transparent, whitened, single.content))
