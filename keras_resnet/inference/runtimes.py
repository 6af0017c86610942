"""What runs a network for a `Predictor`, and the runtimes of exports. Importing this loads no framework."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.stored import ExportRecord, Precision
from keras_resnet.data.dataset import digest
from keras_resnet.data.parallel import THREADS
from keras_resnet.data.views import centre_view, resample
from keras_resnet.errors import UserError
from keras_resnet.files import replacing
from keras_resnet.runs import Run
from keras_resnet.tasks import Task

# The network's own output, what its last dense layer reads, and whether an image has finite outputs.
OUTPUT, FEATURES, OK = "output", "features", "ok"
# From a batch of views to named outputs, each with a row for each view.
Network = Callable[[list[np.ndarray]], dict[str, np.ndarray]]

# The most images and pixels in a batch.
CPU_BATCH = (256, 2**19)
METADATA = "assets.extra/metadata.json"
FILES = {"onnx": "model.onnx", "litert": "model.tflite"}
NO_DENSE_LAYER = "Embeddings are what a model's last Dense layer reads, and this model doesn't end in one."


class Runtime(ABC):
    def __init__(self, interface: ModelInterface, precision: Precision = "float32") -> None:
        self.preprocessing, self.precision = interface.preprocessing, precision

    def view(self, pixels: np.ndarray) -> np.ndarray:
        """What the network is given of a decoded image."""
        return centre_view(pixels, self.preprocessing)

    def batch_size(self, count: int) -> int:
        """For a call with `count` images."""
        return self._fitting(*CPU_BATCH)

    @abstractmethod
    def network(self, count: int, wanted: str = OUTPUT) -> Network:
        """`wanted` is OUTPUT, FEATURES, or UNFAMILIAR for the output and, where it is known, that flag."""

    def float32_network(self, count: int) -> Network | None:
        """What a network in a lower precision is compared with. An export was compared when it was made."""
        return None

    def answer(self, task: Task, row: dict[str, Any], size: tuple[int, int]) -> Any:
        """From an image's row of each output, and its height and width."""
        return task.answer(row[OUTPUT], size)

    def _fitting(self, images: int, pixels: int) -> int:
        return max(1, min(images, pixels // (self.preprocessing.height * self.preprocessing.width)))


class SavedModelRuntime(Runtime):
    """Resizing and post-processing are left to the graph, so that this predicts as the server does."""

    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record, record.precision)
        self.loaded = import_extra("tensorflow", "tensorflow").saved_model.load(str(folder))

    def view(self, pixels: np.ndarray) -> np.ndarray:
        return resample(pixels, pixels.shape[0], pixels.shape[1], self.preprocessing)

    def batch_size(self, count: int) -> int:
        # A batch holds full-size photos, so it is kept small.
        return min(super().batch_size(count), 8)

    def network(self, count: int, wanted: str = OUTPUT) -> Network:
        return self._embed if wanted == FEATURES else self._serve_pixels

    def answer(self, task: Task, row: dict[str, Any], size: tuple[int, int]) -> Any:
        answer = task.served_answer(row, tuple(row["sent_size"].tolist()), size)
        # The graph gives zeros in place of NaN, which JSON lacks.
        return answer * np.nan if isinstance(answer, np.ndarray) and not row[OK] else answer

    def _embed(self, views: list[np.ndarray]) -> dict[str, np.ndarray]:
        return self._call("embed", image_bytes=np.array([encoded(view, "PNG") for view in views], object))

    def _serve_pixels(self, views: list[np.ndarray]) -> dict[str, np.ndarray]:
        batches = [np.stack(views)] if len({view.shape for view in views}) == 1 else [view[None] for view in views]
        replies = [self._call("serve_pixels", images=batch) for batch in batches]
        outputs = {name: np.concatenate([reply[name] for reply in replies]) for name in replies[0]}
        return outputs | {"sent_size": np.array([view.shape[:2] for view in views])}

    def _call(self, signature: str, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows.numpy() for name, rows in self.loaded.signatures[signature](**inputs).items()}


class OnnxRuntime(Runtime):
    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record)
        self.path = folder / FILES["onnx"]
        self.open = partial(import_extra("onnxruntime", "onnx").InferenceSession, providers=["CPUExecutionProvider"])
        self.session = self.open(str(self.path))

    def network(self, count: int, wanted: str = OUTPUT) -> Network:
        name, session = (FEATURES, self._up_to_features()) if wanted == FEATURES else (OUTPUT, self.session)
        return lambda views: {name: session.run(None, {"images": np.stack(views, dtype=np.float32)})[-1]}

    def _up_to_features(self) -> Any:
        """The file has one output, so a copy in memory is given the last dense layer's input as another."""
        model = import_extra("onnx", "onnx").load(self.path)
        if not (dense := [node.input[0] for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]):
            raise UserError(NO_DENSE_LAYER)
        model.graph.output.add(name=dense[-1])
        return self.open(model.SerializeToString())


class LiteRtRuntime(Runtime):
    def __init__(self, folder: Path, record: ExportRecord) -> None:
        super().__init__(record)
        self.path = folder / FILES["litert"]
        self.open = partial(import_extra("ai_edge_litert.interpreter", "litert").Interpreter, num_threads=THREADS)
        self.interpreter = self.open(model_path=str(self.path))

    def network(self, count: int, wanted: str = OUTPUT) -> Network:
        interpreter = self._up_to_features() if wanted == FEATURES else self.interpreter
        interpreter.allocate_tensors()
        (images,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()

        def run(views: list[np.ndarray]) -> dict[str, np.ndarray]:
            found = []
            for view in views:
                interpreter.set_tensor(images["index"], view[None].astype(np.float32))
                interpreter.invoke()
                found.append(interpreter.get_tensor(output["index"])[0])
            # A scale of zero marks a tensor that is not quantized.
            scale, zero = output["quantization"]
            rows = (np.stack(found).astype(np.float32) - zero) * (scale or 1)
            return {FEATURES: rows.reshape(len(views), -1)} if wanted == FEATURES else {OUTPUT: rows}

        return run

    def _up_to_features(self) -> Any:
        """A copy in memory, which ends before the last dense layer."""
        schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
        model = schema.ModelT.InitFromPackedBuf(self.path.read_bytes())
        graph = model.subgraphs[0]
        kinds = [model.operatorCodes[op.opcodeIndex].builtinCode for op in graph.operators]
        if not (dense := [n for n, kind in enumerate(kinds) if kind == schema.BuiltinOperator.FULLY_CONNECTED]):
            raise UserError(NO_DENSE_LAYER)
        graph.outputs, graph.operators = graph.operators[dense[-1]].inputs[:1], graph.operators[: dense[-1]]
        model.signatureDefs, builder = None, import_extra("flatbuffers", "litert").Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return self.open(model_content=bytes(builder.Output()))


RUNTIMES: dict[str, Callable[[Path, ExportRecord], Runtime]] = {
    "savedmodel": SavedModelRuntime,
    "onnx": OnnxRuntime,
    "litert": LiteRtRuntime,
}


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UserError(f"This needs {module}. Install keras-resnet-kit with its `{extra}` extra.") from None


def encoded(pixels: np.ndarray, kind: str) -> bytes:
    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(content, kind, compress_level=0)
    return content.getvalue()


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


def remember_source(folder: Path, run: Run) -> None:
    """An export holds no path, so the machine that makes it notes its run, where the home folder is writable."""
    with suppress(OSError), replacing(_source_file(folder)) as scratch:
        scratch.write_bytes(os.fsencode(run.folder.resolve()))


def source_run(folder: Path, record: ExportRecord) -> Run | None:
    with suppress(UserError, OSError):
        # Before format version 4, the path was in the export.
        run = Run.open(record.source or os.fsdecode(_source_file(folder).read_bytes()))
        # The folder may hold another run by now.
        if run.metrics["train_seconds"] == record.metrics.get("train_seconds"):
            return run
    return None


def _source_file(folder: Path) -> Path:
    home = Path(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"))  # noqa: PTH111  (never raises)
    return home / "keras-resnet" / "exports" / digest((folder / METADATA).read_bytes())
