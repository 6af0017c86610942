"""Boxes drawn on a picture, with their captions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
PALETTE = ("#56b4e9", "#e69f00", "#009e73", "#f0e442", "#d55e00", "#cc79a7", "#0072b2", "#ffffff", "#7f3fbf", "#7f4f24")
LONGEST_CAPTION = 40


@dataclass(frozen=True)
class Outline:
    # Left, top, right and bottom, as fractions of the picture.
    corners: Sequence[float]
    colour: str
    caption: str = ""
    dashed: bool = False


def resized(pixels: np.ndarray, smallest: int, largest: int) -> Image.Image:
    """In colour, with its longer side within these limits."""
    photo = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    longer = min(max(*photo.size, smallest), largest)
    return photo.resize([max(1, side * longer // max(photo.size)) for side in photo.size], reducing_gap=3).convert(
        "RGB"
    )


def with_outlines(picture: Image.Image, outlines: Sequence[Outline]) -> Image.Image:
    """The first outline lies on top, and no line crosses a caption."""
    picture = picture.copy()
    pen, width = ImageDraw.Draw(picture), max(2, round(max(picture.size) / 350))
    font = _font(max(11, round(max(picture.size) / 55)))
    limits = np.tile(picture.size, 2)
    placed = [(each, np.clip(each.corners * limits, 0, limits - 1).round().tolist()) for each in reversed(outlines)]
    for outline, box in placed:
        _frame(pen, box, outline, width)
    for outline, (left, top, _, _) in placed:
        if text := _one_line(outline.caption):
            length, height = pen.textlength(text, font) + 4, sum(font.getmetrics())
            # Above the box, or inside it at the picture's top.
            x, y = max(0, min(left, picture.width - length)), top - height if top >= height else top
            pen.rectangle((x, y, x + length, y + height), outline.colour)
            pen.text((x + 2, y), text, "black" if ImageColor.getcolor(outline.colour, "L") > 115 else "white", font)  # type: ignore[operator]
    return picture


def _frame(pen: ImageDraw.ImageDraw, box: Sequence[float], outline: Outline, width: int) -> None:
    if not outline.dashed:
        pen.rectangle(box, outline=outline.colour, width=width)
        return
    left, top, right, bottom = box
    for x in np.arange(left, right, 5 * width):
        for y in top, bottom:
            pen.line((x, y, min(x + 3 * width, right), y), outline.colour, width)
    for y in np.arange(top, bottom, 5 * width):
        for x in left, right:
            pen.line((x, y, x, min(y + 3 * width, bottom)), outline.colour, width)


def _one_line(caption: str) -> str:
    """A long name loses its middle, so that the score behind it stays."""
    text, half = " ".join(caption.split()), LONGEST_CAPTION // 2
    return text if len(text) <= LONGEST_CAPTION else f"{text[:half]}…{text[-half:]}"


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has few letters beyond ASCII.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
