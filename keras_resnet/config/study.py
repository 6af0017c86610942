"""What a user can ask of `study` and `prune`."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from keras_resnet.config.record import CommaList, Record
from keras_resnet.config.settings import TrainSettings


class TrainingStudySettings(TrainSettings):
    depths: Annotated[tuple[PositiveInt, ...], CommaList] = Field(
        default=(), description="depths to compare, such as 20,56"
    )


class ModelStudySettings(Record):
    images: PositiveInt = Field(
        default=500, description="images to measure on; paths and responses use up to 64 at a time"
    )
    samples: PositiveInt = Field(default=5, description="random draws for each count of blocks")
    seed: int = Field(default=0, ge=0, description="seed of the draws")


class PruneSettings(Record):
    max_params: PositiveFloat | None = Field(default=None, description="drop blocks until there are no more parameters")
    max_latency_ms: PositiveFloat | None = Field(
        default=None, description="drop blocks until an image is served this fast"
    )
    epochs: PositiveInt = Field(default=3, description="epochs of fine-tuning afterwards")
