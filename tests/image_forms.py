"""One picture in the forms that people's files take: each form's bytes, and the pixels that it stands for."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from tests.helpers import picture, saved

UPRIGHT = picture(37, 26)
# How a camera stores the picture under each orientation tag, from the EXIF standard's table.
STORED = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: np.rot90(x, 1),
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def turned(kind, orientation, endian=">", **options):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "maker", orientation
    return saved(Image.fromarray(STORED[orientation](np.asarray(UPRIGHT))), kind, exif=exif, **options)


def good_forms():
    rgb, grey, palette = np.asarray(UPRIGHT), UPRIGHT.convert("L"), UPRIGHT.quantize(60)
    as_grey, as_palette = np.asarray(grey.convert("RGB")), np.asarray(palette.convert("RGB"))
    alpha = np.tile(np.linspace(0, 255, 37).astype(np.uint8), (26, 1))[..., None]
    rgba = Image.fromarray(np.concatenate([rgb, alpha], -1))
    clear_index = np.where(np.asarray(palette)[..., None] == 3, 255, as_palette)
    fine = {"quality": 98, "subsampling": 0}

    def on_white(pixels):
        return pixels * (alpha / 255) + (255 - alpha)

    forms = {
        "jpeg": (saved(UPRIGHT, "JPEG", **fine), rgb),
        "progressive jpeg": (saved(UPRIGHT, "JPEG", progressive=True, **fine), rgb),
        "cmyk jpeg": (saved(UPRIGHT.convert("CMYK"), "JPEG", **fine), rgb),
        "grey jpeg": (saved(grey, "JPEG", quality=98), as_grey),
        "png": (saved(UPRIGHT, "PNG"), rgb),
        "palette png": (saved(palette, "PNG"), as_palette),
        "clear palette png": (saved(palette, "PNG", transparency=3), clear_index),
        "alpha png": (saved(rgba, "PNG"), on_white(rgb)),
        "grey alpha png": (saved(Image.merge("LA", [grey, rgba.getchannel("A")]), "PNG"), on_white(as_grey)),
        "keyed png": (
            saved(palette.convert("RGB"), "PNG", transparency=tuple(palette.getpalette()[9:12])),
            clear_index,
        ),
        "16-bit png": (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG"), as_grey),
        "lossless webp": (saved(UPRIGHT, "WEBP", lossless=True), rgb),
        "grey lossy webp": (saved(grey.convert("RGB"), "WEBP", quality=100), as_grey),
        "alpha webp": (saved(rgba, "WEBP", lossless=True), on_white(rgb)),
        "bmp": (saved(UPRIGHT, "BMP"), rgb),
        "palette bmp": (saved(palette, "BMP"), as_palette),
        "grey bmp": (saved(grey, "BMP"), as_grey),
        "gif": (saved(palette, "GIF"), as_palette),
        "clear gif": (saved(palette, "GIF", transparency=3, comment="made for a test"), clear_index),
        "animated gif": (saved(palette, "GIF", save_all=True, append_images=[picture(37, 26, 5)], loop=0), as_palette),
        "tiff": (saved(UPRIGHT, "TIFF"), rgb),
        "turned tiff": (turned("TIFF", 6), rgb),
        "turned png": (turned("PNG", 7), rgb),
        "turned webp": (turned("WEBP", 8, lossless=True), rgb),
        "little-endian exif": (turned("JPEG", 6, "<", **fine), rgb),
    }
    return forms | {f"orientation {n}": (turned("JPEG", n, **fine), rgb) for n in STORED}


# Each colour type with the bit depths that the PNG standard allows it.
PNG_KINDS = [
    (kind, n)
    for kind, depths in {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}.items()
    for n in depths
]
# The top, left, row step and column step of each interlacing pass.
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def png(colour_type, depth, interlaced):
    """Random pixels. Pillow can't write most of these kinds."""
    rng = np.random.default_rng(depth)
    values = rng.integers(0, 2**depth, (11, 13, {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type]))
    passes = [values[top::down, left::across] for top, left, down, across in ADAM7] if interlaced else [values]
    bits = [row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1 for part in passes for row in part]
    chunks = {b"IHDR": struct.pack(">IIBBBBB", 13, 11, depth, colour_type, 0, 0, interlaced)}
    chunks |= {b"PLTE": rng.bytes(3 * 2**depth)} if colour_type == 3 else {}
    chunks |= {b"IDAT": zlib.compress(b"".join(b"\0" + np.packbits(row).tobytes() for row in bits)), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def tiff(pixels, **options):
    tifffile.imwrite(content := io.BytesIO(), pixels, **options)
    return content.getvalue()


def deep_forms(offset, gain):
    """16-bit files whose values are `offset + gain * pixel`."""
    rgb, grey = np.asarray(UPRIGHT), np.asarray(UPRIGHT.convert("L").convert("RGB"))
    deep_rgb, deep_grey = (offset + gain * each.astype(np.uint16) for each in (rgb, grey[..., 0]))
    opaque = np.full_like(deep_grey, 65535)
    return {
        "grey png": (imagecodecs.png_encode(deep_grey), grey),
        "grey alpha png": (imagecodecs.png_encode(np.dstack([deep_grey, opaque])), grey),
        "colour png": (imagecodecs.png_encode(deep_rgb), rgb),
        "alpha png": (imagecodecs.png_encode(np.dstack([deep_rgb, opaque])), rgb),
        "grey tiff": (tiff(deep_grey), grey),
        "big-endian tiff": (tiff(deep_grey, byteorder=">"), grey),
        "colour tiff": (tiff(deep_rgb, photometric="rgb", compression="lzw"), rgb),
        "planar tiff": (tiff(deep_rgb.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), rgb),
        "turned tiff": (tiff(STORED[6](deep_rgb), photometric="rgb", extratags=[(0x0112, "H", 1, 6)]), rgb),
    }


def bad_forms():
    big = picture(200, 200)
    small = saved(big, "PNG")
    header = b"IHDR" + struct.pack(">II", 15_000, 15_000) + small[24:29]
    jpeg = bytearray(saved(big, "JPEG"))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = struct.pack(">HH", 15_000, 15_000)
    forms = {"empty": b"", "text": b"not an image at all", "huge jpeg": bytes(jpeg)}
    forms["huge png"] = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP"):
        forms[f"cut {kind}"] = (content := saved(big, kind))[: len(content) * 2 // 3]
    return forms
