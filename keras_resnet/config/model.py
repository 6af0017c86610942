"""What a network knows of itself. Saved inside its .keras file."""

from keras_resnet.config.architecture import Architecture
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.record import Record


class ModelRecord(Record):
    architecture: Architecture
    # Both describe the network's own classifier, so they are None where that is new or absent.
    class_names: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    licence: str | None = None
