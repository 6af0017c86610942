"""The records that runs and exports keep on disk."""

import json
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_serializer, model_validator

from keras_resnet import __version__
from keras_resnet.config.architecture import Architecture
from keras_resnet.config.data import SplitOptions
from keras_resnet.config.model import ModelInterface, ModelRecord
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import Recipe
from keras_resnet.config.record import Record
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
    """The resolved settings: all that decides which weights a run ends with. Nothing changes it once it is made."""

    model: ModelRecord
    recipe: Recipe
    weights: str | None
    # Whether the classes differ from those of `weights`, and the head starts from theirs for those in common.
    carries_head: bool = False
    seed: int
    # The key of the score that ranks. Up to format version 3 it was always the task's usual one.
    metric: str | None = None

    @property
    def architecture(self) -> Architecture:
        return self.model.architecture

    @property
    def preprocessing(self) -> Preprocessing:
        return self.model.preprocessing

    def as_settings(self) -> dict[str, Any]:
        """Each setting of `train` that the plan shows, with the value that it got."""
        view, recipe = self.preprocessing, self.recipe
        values = {"depth": self.architecture.depth, **dict(self.architecture), **dict(recipe)}
        values |= {"recipe": recipe.name, "epochs": recipe.epochs, "weights": self.weights or "none", "seed": self.seed}
        return values | {"metric": self.metric, "size": f"{view.height}x{view.width}", "resize": view.resize}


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


class RuntimeRecord(Record):
    """What a run really got from its machine."""

    backend: str
    device: str
    precision: Literal["float32", "mixed_bfloat16", "mixed_float16"]
    xla: bool
    onednn: bool
    devices: int = 1
    hosts: int = 1

    def describe(self) -> str:
        scaling = " with loss scaling" if self.precision == "mixed_float16" else ""
        engine = f"XLA {'on' if self.xla else 'off'}{', oneDNN on' if self.onednn else ''}"
        where = self.device if self.devices == 1 else f"{self.devices} x {self.device} in {self.hosts} host(s)"
        return f"{self.backend} on {where}, {self.precision}{scaling}, {engine}"


class RunRecord(Stored):
    """run.json: the plan, the data that it was made for, and what came of it."""

    status: Literal["running", "finished", "failed"] = "running"
    failure: str | None = None
    # The names of the settings that the user gave.
    given_settings: tuple[str, ...] = ()
    settings: Plan
    data: DataRecord
    runtime: RuntimeRecord
    versions: dict[str, str]
    # What training adds to the planned model's record, such as its thresholds.
    learnt: dict[str, Any] = {}
    metrics: dict[str, Any] = {}

    @property
    def model(self) -> ModelRecord:
        """The record that model.keras holds."""
        return self.settings.model.replace(**self.learnt)

    @property
    def task(self) -> str:
        return self.settings.model.task

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.settings.model.class_names

    @property
    def preprocessing(self) -> Preprocessing:
        return self.settings.preprocessing

    @model_serializer(mode="wrap")
    def _to_file(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """run.json repeats these at its top, for the programs that read it."""
        return self.model.model_dump(include={"task", "class_names", "preprocessing"}) | dump(self)

    @model_validator(mode="before")
    @classmethod
    def _from_file(cls, values: dict[str, Any]) -> dict[str, Any]:
        values, plan = dict(values), values["settings"]
        top = {name: values.pop(name) for name in ModelInterface.model_fields if name in values}
        if isinstance(plan, Plan) or "model" in plan:
            return values
        # Up to format version 3, the model's fields were spread over the top and the settings.
        learnt = {name: top.pop(name) for name in ("thresholds", "trained_on") if name in top}
        model = top | {name: value for name, value in plan.items() if name in ModelRecord.model_fields}
        model["licence"] = values.pop("weights_licence", None)
        plan = {name: value for name, value in plan.items() if name not in model}
        return values | {"settings": plan | {"model": model}, "learnt": learnt}


class ExportRecord(ModelInterface, Stored):
    format: ExportFormat
    int8: bool = False
    # Of the convolutions. Inputs and outputs are the same in each.
    precision: Precision = "float32"
    source: str | None = None
    metrics: dict[str, Any] = {}
    versions: dict[str, str]
