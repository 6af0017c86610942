"""What a model knows of itself."""

from keras_resnet.config.architecture import Architecture
from keras_resnet.config.preprocessing import Normalisation, Preprocessing
from keras_resnet.config.record import Record


class ModelInterface(Record):
    """What a model takes and what its outputs mean. Networks, runs and exports all store this."""

    task: str = "classify"
    # Empty where the classifier is new or absent.
    class_names: tuple[str, ...] = ()
    # The least score at which each class is predicted, for tasks that use one.
    thresholds: tuple[float, ...] | None = None
    preprocessing: Preprocessing

    @property
    def interface(self) -> "ModelInterface":
        return ModelInterface.of(self.given(ModelInterface))


class ModelRecord(ModelInterface):
    """All that is needed to build a network again. It is saved inside the .keras file."""

    architecture: Architecture
    # How many of the last stages the classifier reads.
    head_stages: int = 1
    # Whether it reads the square roots of their pooled maps.
    head_sqrt: bool = False
    normalisation: Normalisation
    licence: str | None = None

    def without_classifier(self) -> "ModelRecord":
        return self.replace(task="classify", class_names=(), thresholds=None, head_stages=1, head_sqrt=False)
