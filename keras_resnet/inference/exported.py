"""Exports as classifiers."""

import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from keras_resnet.config.stored import ExportRecord
from keras_resnet.data.boxes import Boxes
from keras_resnet.data.dataset import digest
from keras_resnet.data.parallel import THREADS
from keras_resnet.data.views import resample
from keras_resnet.errors import UserError
from keras_resnet.files import replacing
from keras_resnet.inference.classifier import Classifier, Engine
from keras_resnet.inference.predict import NOT_FINITE, is_finite
from keras_resnet.runs import Run
from keras_resnet.tasks import ImageLevel, require
from keras_resnet.tasks.base import UNFAMILIAR

METADATA = "assets.extra/metadata.json"
FILES = {"onnx": "model.onnx", "litert": "model.tflite"}
EMBEDDING = "Embedding"
NO_DENSE_LAYER = "Embeddings are what a model's last dense layer reads, and this export has none."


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


def _source_file(folder: Path) -> Path:
    """An export holds no path, so the machine that made it keeps its run's, beside Keras's own settings."""
    home = Path(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"))  # noqa: PTH111  (never raises)
    return home / "keras-resnet" / "exports" / digest((folder / METADATA).read_bytes())


def remember_source(folder: Path, run: Run) -> None:
    """Without a writable home, the export is here what it is on any other machine."""
    with suppress(OSError), replacing(_source_file(folder)) as scratch:
        scratch.write_bytes(os.fsencode(run.folder.resolve()))


def _source_run(folder: Path, record: ExportRecord) -> Run | None:
    with suppress(UserError, OSError):
        # Before format version 4, the path was in the export.
        run = Run.open(record.source or os.fsdecode(_source_file(folder).read_bytes()))
        # The folder may hold another run by now.
        if run.metrics["train_seconds"] == record.metrics.get("train_seconds"):
            return run
    return None


class _Embedder(Classifier):
    """An export's view of an image, and its features in place of its probabilities."""

    def __init__(self, export: Classifier, features: Callable[[list[np.ndarray]], np.ndarray]) -> None:
        super().__init__(export.interface)
        self.export, self.features, self.batch_size = export, features, export.batch_size

    def view(self, image: np.ndarray) -> np.ndarray:
        return self.export.view(image)

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return self.features(views)


def _png(view: np.ndarray) -> bytes:
    content = io.BytesIO()
    Image.fromarray(view[..., 0] if view.shape[-1] == 1 else view).save(content, "PNG", compress_level=0)
    return content.getvalue()


class SavedModelClassifier(Classifier):
    """Resizing and post-processing are left to the graph, so that this predicts as the server does."""

    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record, _source_run(folder, record))
        self.precision = record.precision
        self.loaded = import_extra("tensorflow", "tensorflow").saved_model.load(str(folder))
        # A batch holds full-size photos, so it is kept small.
        self.batch_size = min(self.batch_size, 8)

    def view(self, image: np.ndarray) -> np.ndarray:
        return resample(image, image.shape[0], image.shape[1], self.preprocessing)

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return self._serve(views)

    def finish(self, row: Any, size: tuple[int, int]) -> Any:
        if not isinstance(self.task, ImageLevel) and not is_finite(row):
            raise UserError(f"An image has no boxes: {NOT_FINITE}.")
        # A large JPEG reached the graph at half its size.
        return replace(row, size=size) if isinstance(row, Boxes) else row

    def engine(self, count: int) -> Engine:
        flags = UNFAMILIAR in self.loaded.signatures["serve_pixels"].structured_outputs
        flagging = partial(self._serve, flagged=True) if flags else None
        return Engine(self.probabilities, self.batch_size, flagging=flagging)

    @cached_property
    def embedder(self) -> Classifier:
        require(self.task, ImageLevel, EMBEDDING)

        def features(views: list[np.ndarray]) -> np.ndarray:
            reply = self.loaded.signatures["embed"](image_bytes=np.array([_png(view) for view in views], object))
            if not reply["ok"].numpy().all():
                raise UserError(f"An image is too large for the export's `embed` signature, or {NOT_FINITE}.")
            return reply["features"].numpy()

        return _Embedder(self, features)

    def _serve(self, views: list[np.ndarray], *, flagged: bool = False) -> np.ndarray:
        batches = [np.stack(views)] if len({view.shape for view in views}) == 1 else [view[None] for view in views]
        rows = []
        for batch in batches:
            reply = {name: x.numpy() for name, x in self.loaded.signatures["serve_pixels"](images=batch).items()}
            size, served = (
                batch.shape[1:3],
                (dict(zip(reply, row, strict=True)) for row in zip(*reply.values(), strict=True)),
            )
            answers = self.task.collect([self.task.served_answer(row, size, size) for row in served])
            # The graph gives zeros in their place, because JSON has no NaN.
            answers[~reply.get("ok", np.True_)] = np.nan
            rows.append(np.column_stack([answers, reply[UNFAMILIAR]]) if flagged else answers)
        return np.concatenate(rows)


class OnnxClassifier(Classifier):
    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record, _source_run(folder, record))
        runtime = import_extra("onnxruntime", "onnx")
        self.path, self._open = (
            folder / FILES["onnx"],
            partial(runtime.InferenceSession, providers=["CPUExecutionProvider"]),
        )
        self.session = self._open(str(self.path))

    @cached_property
    def embedder(self) -> Classifier:
        """The file has one output, so a copy in memory is given the last dense layer's input as another."""
        require(self.task, ImageLevel, EMBEDDING)
        model = import_extra("onnx", "onnx").load(self.path)
        if not (dense := [node.input[0] for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]):
            raise UserError(NO_DENSE_LAYER)
        model.graph.output.add(name=dense[-1])
        session = self._open(model.SerializeToString())
        return _Embedder(self, lambda views: session.run(dense[-1:], {"images": np.stack(views, dtype=np.float32)})[0])

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return self.session.run(["probabilities"], {"images": np.stack(views).astype(np.float32)})[0]


class LiteRtClassifier(Classifier):
    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record, _source_run(folder, record))
        self.path = folder / FILES["litert"]
        self.interpreter = _interpreter(model_path=str(self.path))

    def probabilities(self, views: list[np.ndarray]) -> np.ndarray:
        return _interpret(self.interpreter, views)

    @cached_property
    def embedder(self) -> Classifier:
        """A copy in memory, which ends before the last dense layer."""
        require(self.task, ImageLevel, EMBEDDING)
        schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
        model = schema.ModelT.InitFromPackedBuf(self.path.read_bytes())
        graph, kinds = model.subgraphs[0], [code.builtinCode for code in model.operatorCodes]
        dense = [
            n for n, op in enumerate(graph.operators) if kinds[op.opcodeIndex] == schema.BuiltinOperator.FULLY_CONNECTED
        ]
        if not dense:
            raise UserError(NO_DENSE_LAYER)
        graph.outputs, graph.operators = graph.operators[dense[-1]].inputs[:1], graph.operators[: dense[-1]]
        model.signatureDefs, builder = None, import_extra("flatbuffers", "litert").Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        interpreter = _interpreter(model_content=bytes(builder.Output()))
        return _Embedder(self, lambda views: _interpret(interpreter, views).reshape(len(views), -1))


def _interpreter(**model: Any) -> Any:
    interpreter = import_extra("ai_edge_litert.interpreter", "litert").Interpreter(**model, num_threads=THREADS)
    interpreter.allocate_tensors()
    return interpreter


def _interpret(interpreter: Any, views: list[np.ndarray]) -> np.ndarray:
    (images,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    rows = []
    for view in views:
        interpreter.set_tensor(images["index"], view[None].astype(np.float32))
        interpreter.invoke()
        rows.append(interpreter.get_tensor(output["index"])[0])
    # A scale of zero marks a tensor that is not quantized.
    scale, zero = output["quantization"]
    return (np.stack(rows).astype(np.float32) - zero) * (scale or 1)


CLASSIFIERS: dict[str, Any] = {"savedmodel": SavedModelClassifier, "onnx": OnnxClassifier, "litert": LiteRtClassifier}
