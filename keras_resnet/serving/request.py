"""What is to be exported: a Keras model with its interface and origin."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.stored import Precision
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import Activation
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.inference.interface import changed, check_habits, own_interface
from keras_resnet.inference.load import ModelLike, load, own_model
from keras_resnet.inference.losses import LossInput, loss_input
from keras_resnet.inference.own_model import OwnClassifier
from keras_resnet.runs import Run


@dataclass(frozen=True)
class ExportRequest:
    model: keras.Model
    # Without class names, the classes are numbered.
    interface: ModelInterface
    # The folder of its run. It is never written into the export.
    source: str | None = None
    # What the user asked to have applied to the output.
    activation: Activation | None = None
    loss_input: LossInput | None = None
    precision: Precision = "float32"

    def __post_init__(self) -> None:
        self.interface.preprocessing.check_grey_or_colour()

    @property
    def run(self) -> Run | None:
        return Run.open(self.source) if self.source else None


def request_for(
    model: ModelLike,
    class_names: Sequence[str] | None,
    changes: dict[str, object],
    activation: Activation | None = None,
) -> ExportRequest:
    """`changes` are the user's changes to the preprocessing."""
    source = None
    if (own := own_model(model)) is not None:
        network, interface = own, own_interface(own, class_names, changes, "The export")
    else:
        classifier = load(model)
        if not isinstance(classifier, KerasClassifier):
            raise UserError(f"{model} is an export already. Export the run that it came from.")
        source = str(classifier.run.folder.resolve()) if classifier.run else None
        network, interface = classifier.model, changed(classifier.interface, class_names, changes)
        if isinstance(classifier, OwnClassifier):
            network, activation = classifier.original, activation or classifier.activation
            check_habits(network, interface.preprocessing)
    if not all(np.isfinite(weight).all() for weight in network.get_weights() if weight.dtype.kind == "f"):
        raise UserError("The model's weights are not finite, so its training diverged. Nothing was exported.")
    return ExportRequest(network, interface, source, activation, loss_input(network))
