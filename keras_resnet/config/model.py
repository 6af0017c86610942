"""What a model knows of itself."""

from collections.abc import Sequence
from typing import Any

import yaml

from keras_resnet.config.architecture import Architecture
from keras_resnet.config.preprocessing import Normalisation, Preprocessing
from keras_resnet.config.record import Record
from keras_resnet.config.sketch import Sketch, joined
from keras_resnet.errors import UserError


def transfer_head(architecture: Architecture) -> dict[str, Any]:
    """A pretrained net's last stage is specialised for its old classes. The stages before it still know textures."""
    return {"head_stages": 3, "head_sqrt": True} if len(architecture.stages) > 3 else {}


class TargetScale(Record):
    """Of one number that a model predicts, in the user's units."""

    mean: float = 0
    std: float = 1
    # Half the width of its 90% interval.
    margin: float = 0


class ModelInterface(Record):
    """What a model takes and what its outputs mean. Networks and exports store this."""

    task: str = "classify"
    # Empty where the classifier is new or absent.
    class_names: tuple[str, ...] = ()
    # The least score at which each class is predicted, for tasks that use one.
    thresholds: tuple[float, ...] | None = None
    # One for each of `class_names`, where those are numbers to predict.
    target_scales: tuple[TargetScale, ...] = ()
    preprocessing: Preprocessing
    # The images that it and its ancestors were fitted on, as far as known, so that `evaluate` can leave them out.
    trained_on: tuple[Sketch, ...] = ()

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
        head = transfer_head(self.architecture) if pretrained else {}
        return self.without_classifier().fitted_to(interface).replace(**head)

    def without_classifier(self) -> "ModelRecord":
        blank = ModelInterface(preprocessing=self.preprocessing, trained_on=self.body_trained_on)
        return self.replace(**dict(blank), head_stages=1, head_sqrt=False, fitted_layer=None)

    @property
    def body_trained_on(self) -> tuple[Sketch, ...]:
        """What is left of `trained_on` once the classifier is made anew."""
        return tuple(each for each in self.trained_on if not each.head_only)

    def fitted_to(self, data: ModelInterface) -> "ModelRecord":
        return self.replace(**dict(data) | {"trained_on": joined(self.trained_on, data.trained_on)})


class _ClassName(str):
    """Brings its data's interface into any list that it is copied to."""

    interface: ModelInterface

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        # A pickle of the names must open without this package.
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> "_ClassName":
        return self


# Class names are often written to a config, where they are plain text.
for _dumper in yaml.SafeDumper, yaml.Dumper:
    _dumper.add_representer(_ClassName, lambda dumper, name: dumper.represent_str(str(name)))


class ClassNames(list[str]):
    """A data set's class names. They also tell a builder the data's task and preprocessing, and so does a copy."""

    def __init__(self, interface: ModelInterface) -> None:
        names = [_ClassName(name) for name in interface.class_names]
        for name in names:
            name.interface = interface
        super().__init__(names)
        self.interface = interface

    @staticmethod
    def interface_of(names: Sequence[str] | None) -> ModelInterface | None:
        """None for other names than a data set's."""
        if names is None or not len(names):
            return None
        interface = getattr(names, "interface", None) or getattr(next(iter(names)), "interface", None)
        if not interface or sorted(map(str, names)) != sorted(interface.class_names):
            return None
        if tuple(names) != interface.class_names:
            raise UserError(
                "These class names are in another order than the data's labels, so outputs would get the wrong "
                "names. Give data.class_names as they are."
            )
        return interface
