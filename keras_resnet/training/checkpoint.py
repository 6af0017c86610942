"""All that a run needs to go on from a step, in one file that is replaced whole."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from keras_resnet.errors import Diverged, UserError
from keras_resnet.files import remove_own, replacing
from keras_resnet.models.network import leaf_layers
from keras_resnet.training.resident import ResidentImages

CHECKPOINTS = "checkpoints"
DIVERGED = (
    "Training diverged at step {step}: the loss is no longer finite. Try a lower --learning-rate and a new --out."
)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    # Steps, and summed loss and accuracy, of the epoch under way.
    sums: list[float] = field(default_factory=lambda: [0, 0, 0])


def save(path: Path, trainer: keras.Model, progress: Progress) -> None:
    tensors = {str(index): keras.ops.convert_to_numpy(variable) for index, variable in enumerate(_state(trainer))}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise Diverged(DIVERGED.format(step=progress.step))
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, {"progress": json.dumps(asdict(progress))}))


def restore(path: Path, trainer: keras.Model) -> Progress:
    if not path.exists():
        return Progress()
    try:
        with safetensors.safe_open(path, "np") as file:
            for index, variable in enumerate(_state(trainer)):
                variable.assign(file.get_tensor(str(index)))
            return Progress(**json.loads(file.metadata()["progress"]))
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it to train again from the start.") from None


def remove_all(run_folder: Path) -> None:
    remove_own(run_folder / CHECKPOINTS, r"(training|last stage|all layers)\.safetensors")


def _state(trainer: keras.Model) -> list[keras.Variable]:
    """Without the loss scale and resident images, so that a run can move to another kind of device."""
    optimizer = getattr(trainer.optimizer, "inner_optimizer", trainer.optimizer)
    layers = [layer for layer in leaf_layers(trainer) if not isinstance(layer, ResidentImages)]
    return [*(variable for layer in layers for variable in layer.variables), *optimizer.variables]
