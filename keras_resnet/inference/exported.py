"""Exports as classifiers."""

import re
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from keras_resnet.config.stored import ExportRecord
from keras_resnet.data.parallel import THREADS
from keras_resnet.data.views import resample
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Classifier, Engine
from keras_resnet.runs import Run
from keras_resnet.tasks.base import UNFAMILIAR

METADATA = "assets.extra/metadata.json"
FILES = {"onnx": "model.onnx", "litert": "model.tflite"}


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UserError(f"This needs {module}. Install keras-resnet-kit with its `{extra}` extra.") from None


def versions(base: Path, prefix: str = "") -> dict[int, Path]:
    """The numbered children. Without a prefix, those that TF Serving takes for versions."""
    children = base.iterdir() if base.is_dir() else ()
    return {int(match[1]): child for child in children if (match := re.fullmatch(f"{prefix}([0-9]+)", child.name))}


def find_export(path: Path) -> Path | None:
    """The export that a path means: a version, its model file, or the newest version under a base."""
    folder = path.parent if path.name in FILES.values() else path
    if numbered := versions(path) or versions(path, f"(?:{'|'.join(FILES)})-"):
        folder = numbered[max(numbered)]
    return folder if (folder / METADATA).is_file() else None


def open_export(folder: Path) -> Classifier:
    record = ExportRecord.read(folder / METADATA)
    return CLASSIFIERS[record.format](folder, record)


def _source_run(record: ExportRecord) -> Run | None:
    with suppress(UserError, OSError):
        run = Run.open(record.source) if record.source else None
        # The folder may hold another run by now.
        if run and run.metrics["train_seconds"] == record.metrics.get("train_seconds"):
            return run
    return None


class SavedModelClassifier(Classifier):
    """Resizing is left to the graph, so that this predicts as the server does."""

    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record, _source_run(record))
        self.precision = record.precision
        self.loaded = import_extra("tensorflow", "tensorflow").saved_model.load(str(folder))
        # A batch holds full-size photos, so it is kept small.
        self.batch_size = min(self.batch_size, 8)

    def view(self, image: np.ndarray) -> np.ndarray:
        return resample(image, image.shape[0], image.shape[1], self.preprocessing)

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return self._serve(["probabilities"], views)

    def engine(self, count: int) -> Engine:
        flags = UNFAMILIAR in self.loaded.signatures["serve_pixels"].structured_outputs
        flagging = partial(self._serve, ["probabilities", UNFAMILIAR]) if flags else None
        return Engine(self.probabilities, self.batch_size, flagging=flagging)

    def _serve(self, outputs: list[str], views: list[np.ndarray]) -> np.ndarray:
        batches = [np.stack(views)] if len({view.shape for view in views}) == 1 else [view[None] for view in views]
        replies = (self.loaded.signatures["serve_pixels"](images=batch) for batch in batches)
        return np.concatenate([np.column_stack([reply[name].numpy() for name in outputs]) for reply in replies])


class OnnxClassifier(Classifier):
    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record, _source_run(record))
        runtime = import_extra("onnxruntime", "onnx")
        self.session = runtime.InferenceSession(str(folder / FILES["onnx"]), providers=["CPUExecutionProvider"])

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return self.session.run(["probabilities"], {"images": np.stack(views).astype(np.float32)})[0]


class LiteRtClassifier(Classifier):
    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record, _source_run(record))
        runtime = import_extra("ai_edge_litert.interpreter", "litert")
        self.interpreter = runtime.Interpreter(str(folder / FILES["litert"]), num_threads=THREADS)
        self.interpreter.allocate_tensors()

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        (images,), (output,) = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        rows = []
        for view in views:
            self.interpreter.set_tensor(images["index"], view[None].astype(np.float32))
            self.interpreter.invoke()
            rows.append(self.interpreter.get_tensor(output["index"])[0])
        return np.stack(rows)


CLASSIFIERS: dict[str, Any] = {"savedmodel": SavedModelClassifier, "onnx": OnnxClassifier, "litert": LiteRtClassifier}
