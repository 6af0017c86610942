"""All that a run needs to go on from a step, in one file that is replaced whole."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from keras_resnet.config.recipe import Phase, Recipe
from keras_resnet.errors import Diverged, UserError
from keras_resnet.files import remove_own, replacing
from keras_resnet.models.backbone import leaf_layers
from keras_resnet.training.steps import ResidentImages

CHECKPOINTS = "checkpoints"
DIVERGED = (
    "Training diverged at step {step}: the loss is no longer finite. Try a lower --learning-rate and a new --out."
)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    # Steps, and the summed loss and compiled metric, of the epoch under way.
    sums: list[float] = field(default_factory=lambda: [0, 0, 0])


def path_for(run_folder: Path, phase: Phase) -> Path:
    return run_folder / CHECKPOINTS / f"{phase.name}.safetensors"


def save(path: Path, model: keras.Model, progress: Progress) -> None:
    tensors = {name: keras.ops.convert_to_numpy(variable) for name, variable in _state(model).items()}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise Diverged(DIVERGED.format(step=progress.step))
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, {"progress": json.dumps(asdict(progress))}))


def restore(path: Path, model: keras.Model) -> Progress:
    if not path.exists():
        return Progress()
    try:
        with safetensors.safe_open(path, "np") as file:
            # Format version 1 numbered the variables, in this same order.
            numbered = "0" in list(file.keys())
            # Versions 1 and 2 left out the stages that were frozen, which come first.
            for index, (name, variable) in enumerate(list(_state(model).items())[-len(file.keys()) :]):
                variable.assign(file.get_tensor(str(index) if numbered else name))
            return Progress(**json.loads(file.metadata()["progress"]))
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"{path} is damaged ({str(error)[:200]}). Delete it to train again from the start.") from None


def remove_all(run_folder: Path, recipe: Recipe) -> None:
    remove_own(run_folder / CHECKPOINTS, *(re.escape(path_for(run_folder, phase).name) for phase in recipe.phases))


def _state(model: keras.Model) -> dict[str, keras.Variable]:
    """Without the loss scale and resident images, so that a run can move to another kind of device."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    owners = {layer.name: layer for layer in leaf_layers(model) if not isinstance(layer, ResidentImages)}
    return {
        f"{name}/{variable.name}": variable
        for name, owner in (owners | {"optimizer": optimizer}).items()
        for variable in owner.variables
    }
