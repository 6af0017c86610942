"""Pictures for people to look at: thumbnails, heat maps, and boxes with their captions."""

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
# The longer side of a picture in a report, with boxes and without.
SIDE, THUMBNAIL = 512, 160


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


@dataclass(frozen=True)
class Outcome:
    name: str
    meaning: str
    colour: str
    dashed: bool = False

    def outline(self, corners: np.ndarray, caption: str = "") -> Outline:
        return Outline(corners.tolist(), self.colour, caption, self.dashed)


FOUND = Outcome("found", "a prediction that overlaps a true box of its class", "#009e73")
MISSED = Outcome("missed", "a true box that no prediction found", "#f0e442", dashed=True)
FALSE = Outcome("false", "a prediction with no true box of its own", "#d55e00")
IGNORED = Outcome("not scored", "a crowd, or a box marked as difficult", "#999999", dashed=True)
LEGEND = (FOUND, MISSED, FALSE, IGNORED)


@dataclass(frozen=True)
class Judged:
    """A picture with its boxes drawn."""

    name: str
    picture: Image.Image
    found: int
    missed: int
    false: int


@dataclass(frozen=True)
class Picture:
    """An image as the network saw it, with its Grad-CAM heat map if it is to have an overlay."""

    name: str
    view: np.ndarray
    heat: np.ndarray | None = None

    @property
    def thumbnail(self) -> Image.Image:
        image = Image.fromarray(np.repeat(self.view, 3 // self.view.shape[-1], -1))
        size = [max(1, side * THUMBNAIL // max(image.size)) for side in image.size]
        return image.resize(size, Image.Resampling.NEAREST if max(image.size) < 64 else Image.Resampling.LANCZOS)

    @property
    def overlay(self) -> Image.Image:
        assert self.heat is not None
        picture = self.thumbnail
        heat = np.asarray(Image.fromarray(self.heat.astype(np.float32)).resize(picture.size, Image.Resampling.BILINEAR))
        return with_heat(picture, heat)


def with_heat(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """`heat` runs from 0 to 1, and has the picture's size."""
    return Image.blend(picture, Image.fromarray(matplotlib.colormaps["turbo"](heat, bytes=True)[..., :3]), 0.45)
