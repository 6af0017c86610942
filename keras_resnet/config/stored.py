"""The records that runs and exports keep on disk."""

import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

from keras_resnet import __version__
from keras_resnet.config.architecture import Architecture
from keras_resnet.config.data import SplitOptions
from keras_resnet.config.model import ModelInterface, ModelRecord
from keras_resnet.config.preprocessing import Normalisation, Preprocessing
from keras_resnet.config.recipe import Recipe
from keras_resnet.config.record import Record
from keras_resnet.config.runtime import Runtime
from keras_resnet.errors import UserError
from keras_resnet.files import write_text

FORMAT_VERSION = 4
ExportFormat = Literal["savedmodel", "onnx", "litert"]
Precision = Literal["float32", "bfloat16"]


def library_versions() -> dict[str, str]:
    installed = {"keras-resnet-kit": __version__}
    for name in ("keras", "tensorflow", "jax", "keras-tuner", "numpy", "pillow"):
        with suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    return installed


class Stored(Record):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
            if values["format_version"] <= FORMAT_VERSION:
                return cls.of(values)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or was not written by keras-resnet: {error}") from None
        raise UserError(f"{path} has format version {values['format_version']}. Upgrade keras-resnet to open it.")

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(self.model_dump(mode="json"), indent=2, ensure_ascii=False) + "\n")


class Plan(Record):
    """The resolved settings: all that decides which weights a run ends with."""

    architecture: Architecture
    head_stages: int = 1
    head_sqrt: bool = False
    # Whether the classes differ from those of `weights`, and the head starts from theirs for those in common.
    carries_head: bool = False
    recipe: Recipe
    normalisation: Normalisation
    preprocessing: Preprocessing
    weights: str | None
    seed: int
    # The key of the score that ranks. Up to format version 3 it was always the task's usual one.
    metric: str | None = None

    def as_settings(self) -> dict[str, Any]:
        """Each setting of `train` that the plan shows, with the value that it got."""
        preprocessing, recipe = self.preprocessing, self.recipe
        values = {"depth": self.architecture.depth, **dict(self.architecture), **dict(recipe)}
        values |= {"recipe": recipe.name, "epochs": recipe.epochs, "weights": self.weights or "none", "seed": self.seed}
        values |= {"metric": self.metric}
        return values | {"size": f"{preprocessing.height}x{preprocessing.width}", "resize": preprocessing.resize}


class DataRecord(Record):
    source: str
    # None in format version 1.
    options: SplitOptions | None = None
    fingerprint: str
    counts: dict[str, int]
    left_out: dict[str, str] = {}
    copies: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()

    def identity(self) -> dict[str, Any]:
        """What the data is, wherever it lies."""
        counts = {f"the number of {part} images": count for part, count in self.counts.items()}
        return {**counts, "the data's fingerprint": self.fingerprint}


class RunRecord(ModelInterface, Stored):
    status: Literal["running", "finished", "failed"] = "running"
    failure: str | None = None
    # The names of the settings that the user gave.
    given_settings: tuple[str, ...] = ()
    settings: Plan
    data: DataRecord
    weights_licence: str | None = None
    runtime: Runtime
    versions: dict[str, str]
    metrics: dict[str, Any] = {}

    @property
    def model_record(self) -> ModelRecord:
        return ModelRecord.of(
            self.settings.given(ModelRecord) | dict(self.interface) | {"licence": self.weights_licence}
        )


class ExportRecord(ModelInterface, Stored):
    format: ExportFormat
    int8: bool = False
    # Of the convolutions. Inputs and outputs are the same in each.
    precision: Precision = "float32"
    source: str | None = None
    metrics: dict[str, Any] = {}
    versions: dict[str, str]
