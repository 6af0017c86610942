"""How an image of any size becomes the network's input. Stored with the weights."""

from fractions import Fraction
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from keras_resnet.config.record import Record
from keras_resnet.errors import UserError

MAX_PIXELS = 80_000_000
# A larger JPEG is decoded at half its size, which takes a quarter of the memory. Phones reach 200 megapixels.
MAX_JPEG_PIXELS = 210_000_000
PAD_GREY = 128

JpegDct = Literal["accurate", "fast"]


class Normalisation(Record):
    """Per-channel statistics on the 0..255 scale. The model applies them itself."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def for_channels(self, channels: int) -> Self:
        """The same statistics, repeated or cut to this many channels."""
        return self.replace(mean=(self.mean * channels)[:channels], deviation=(self.deviation * channels)[:channels])


IMAGENET = Normalisation(mean=(123.675, 116.28, 103.53), deviation=(58.395, 57.12, 57.375))
IMAGENET_GREY = Normalisation(mean=(114.5,), deviation=(57.6,))


class Preprocessing(Record):
    height: PositiveInt
    width: PositiveInt
    channels: PositiveInt = 3
    # None keeps the whole image. A number resizes it, then crops this share of its side from the centre.
    crop_fraction: float | None = Field(default=None, gt=0, le=1)
    # What the resized image must cover before the crop: a square of the input's longer side, or the input itself.
    crop_covers: Literal["square", "input"] = "square"
    # Where the margin is odd, timm rounds the crop's offset to even and transformers rounds it down.
    crop_rounding: Literal["even", "down"] = "even"
    # A whole image is stretched to the input, or keeps its aspect between grey bars.
    pad: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    antialias: bool = True
    # The values of a 16-bit file that become 0 and 255. With None, its high byte is the pixel.
    pixel_range: tuple[int, int] | None = None
    # Pillow decodes JPEG with libjpeg's accurate transform, and TensorFlow by default with the fast one.
    jpeg_dct: JpegDct = "accurate"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.antialias and (self.resize != "stretch" or self.interpolation != "bilinear"):
            raise ValueError("only a bilinear stretch can go without antialiasing")
        if self.pad and self.crop_fraction:
            raise ValueError("an image is either padded or cropped")
        if self.pixel_range and not 0 <= self.pixel_range[0] < self.pixel_range[1] <= 65535:
            raise ValueError("pixel_range must rise, within 0 to 65535")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def side(self) -> int:
        return max(self.height, self.width)

    @property
    def resize(self) -> Literal["crop", "stretch", "pad"]:
        return "crop" if self.crop_fraction else "pad" if self.pad else "stretch"

    def check_grey_or_colour(self) -> None:
        if self.channels not in (1, 3):
            raise UserError(
                f"The model takes {self.channels} channels, and images are read as grey or colour only. "
                "Use the model's own predict, evaluate and export methods."
            )

    def covered(self, side: int | None = None) -> tuple[int, int]:
        """The least height and width of the resized image, before its crop. `side` overrides the longer of them."""
        side = side or int(self.side / (self.crop_fraction or 1))
        if self.crop_fraction and self.crop_covers == "square":
            return side, side
        return self.height * side // self.side, self.width * side // self.side

    def resized(self, height: int, width: int, side: int | None = None) -> tuple[int, int]:
        """An image's size after resizing, before it is cropped or padded."""
        rows, columns = self.covered(side)
        if self.resize == "stretch":
            return rows, columns
        factor = (min if self.pad else max)(Fraction(rows, height), Fraction(columns, width))
        return max(1, int(height * factor)), max(1, int(width * factor))

    def describe(self) -> str:
        size, method = (
            f"{self.height}x{self.width}",
            self.interpolation + ("" if self.antialias else ", no antialiasing"),
        )
        text = {
            "stretch": f"stretched to {size} ({method})",
            "pad": f"fitted into {size} ({method}) and padded",
            "crop": "resized to cover {}x{} ({}), then the central {}".format(*self.covered(), method, size),
        }[self.resize]
        return text + ("; 16-bit values {} to {} become 0 to 255".format(*self.pixel_range) if self.pixel_range else "")
