"""What a model knows of itself."""

from collections.abc import Sequence
from typing import Any

from keras_resnet.config.architecture import Architecture
from keras_resnet.config.preprocessing import Normalisation, Preprocessing
from keras_resnet.config.record import Record


def transfer_head(architecture: Architecture) -> dict[str, Any]:
    """A pretrained net's last stage is specialised for its old classes. The stages before it still know textures."""
    return {"head_stages": 3, "head_sqrt": True} if len(architecture.stages) > 3 else {}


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
    # The name of a Dense layer of the user's that `fit_head` fitted. The classes are then that layer's.
    fitted_layer: str | None = None

    def with_new_classifier(self, interface: ModelInterface, *, pretrained: bool) -> "ModelRecord":
        return self.without_classifier().replace(
            **dict(interface), **(transfer_head(self.architecture) if pretrained else {})
        )

    def without_classifier(self) -> "ModelRecord":
        return self.replace(
            task="classify", class_names=(), thresholds=None, head_stages=1, head_sqrt=False, fitted_layer=None
        )


class ClassNames(list[str]):
    """A data set's class names. They also tell a builder the data's task and preprocessing."""

    def __init__(self, interface: ModelInterface) -> None:
        super().__init__(interface.class_names)
        self.interface = interface

    @staticmethod
    def interface_of(names: Sequence[str] | None) -> ModelInterface | None:
        """None for a plain list, and for one that was sorted or changed, which no longer fits the data's labels."""
        return (
            names.interface if isinstance(names, ClassNames) and tuple(names) == names.interface.class_names else None
        )
