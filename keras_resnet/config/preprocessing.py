"""How an image of any size becomes the network's input. Stored with the weights."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from keras_resnet.config.record import Record

MAX_PIXELS = 64_000_000


class Normalisation(Record):
    """Per-channel statistics on the 0..255 scale. The model applies them itself."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]


IMAGENET = Normalisation(mean=(123.675, 116.28, 103.53), deviation=(58.395, 57.12, 57.375))


class Preprocessing(Record):
    height: PositiveInt
    width: PositiveInt
    channels: Literal[1, 3] = 3
    # None stretches the whole image to the input. A number resizes the shorter side, then crops the centre.
    crop_fraction: float | None = Field(default=None, gt=0, le=1)
    # Where the margin is odd, timm rounds the crop's offset to even and transformers rounds it down.
    crop_rounding: Literal["even", "down"] = "even"
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    antialias: bool = True

    @model_validator(mode="after")
    def _antialiased_unless_plain(self) -> Self:
        if not self.antialias and (self.crop_fraction or self.interpolation != "bilinear"):
            raise ValueError("only a bilinear stretch can go without antialiasing")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def side(self) -> int:
        return max(self.height, self.width)

    @property
    def shorter_side(self) -> int:
        """Of the resized image, before its crop."""
        return int(self.side / (self.crop_fraction or 1))

    def describe(self) -> str:
        how = f"{self.interpolation}{'' if self.antialias else ', no antialiasing'}"
        if self.crop_fraction is None:
            return f"stretched to {self.height}x{self.width} ({how})"
        return f"shorter side to {self.shorter_side} ({how}), then the central {self.height}x{self.width}"
