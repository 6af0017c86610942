"""The checks that an export passes before it gets a version number."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_resnet.config.stored import ExportRecord, Precision
from keras_resnet.data.decoding import decode
from keras_resnet.data.views import centre_view
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import Activation, output_rows
from keras_resnet.inference.graph.frozen import Frozen
from keras_resnet.runtime import processes
from keras_resnet.serving.deploy import OLDEST_SERVER
from keras_resnet.serving.formats.saved_model import GRAPH_FILE
from keras_resnet.serving.graph import images as graph_images
from keras_resnet.serving.memory import LEAN_ALLOCATOR, check_child, release
from keras_resnet.tasks import ImageLevel, task_of

# From resized images to the probabilities that an export has to give.
Reference = Callable[[Any], np.ndarray]

TOLERANCE = 5e-3
# Its rounding depends on the kernel that is chosen for each batch size.
BFLOAT16_TOLERANCE = 5e-2
PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
FORBIDDEN_TYPES = {"float32": (tf.float16, tf.bfloat16), "bfloat16": (tf.float16,)}
# What the op registry of the TensorFlow in setup.py has, and that of the oldest server lacks.
NEWER_OPS = {"DecodeJxl", "_CopyFromGpuToHost", "_CopyFromHostToGpu"}
NEWER_ATTRIBUTES = {
    "TensorListGetItem": {"Tshape"},
    "BatchFunction": {
        "enable_batching_task_lazy_cancellation",
        "enable_priority_aware_batch_scheduler",
        "enable_priority_aware_batch_scheduler_resplit",
        "num_warmup_batch_threads",
        "per_criticality_batch_timeout_micros",
    },
}


def check_ops(folder: Path, precision: Precision = "float32") -> None:
    graph = saved_model_pb2.SavedModel.FromString((folder / GRAPH_FILE).read_bytes()).meta_graphs[0].graph_def
    functions, forbidden = graph.library.function, {each.as_datatype_enum for each in FORBIDDEN_TYPES[precision]}
    for node in [*graph.node, *(node for function in functions for node in function.node_def)]:
        if problem := _unservable(node, forbidden):
            raise UserError(f"Nothing was exported: TF Serving can't run {node.name} ({node.op}), which {problem}.")


def _unservable(node: Any, forbidden: set[int]) -> str | None:
    if node.op.startswith("Xla") or ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b):
        return "needs XLA"
    if node.op in PYTHON_OPS:
        return "calls Python"
    if any({value.type, *value.list.type} & forbidden for value in node.attr.values()):
        return "works in half precision"
    if node.op in NEWER_OPS or NEWER_ATTRIBUTES.get(node.op, set()) & set(node.attr):
        return f"is newer than TF Serving {OLDEST_SERVER}"
    return None


def own_outputs(model: keras.Model, views: Any) -> Any:
    """From the model with its own variables: nothing is folded or added."""
    # An eager call would hold every layer's output at once.
    call = tf.function(lambda images: model(images, training=False), autograph=False)
    return keras.tree.map_structure(np.asarray, call(tf.cast(views, tf.float32)))


def own_probabilities(model: keras.Model, activation: Activation, views: Any) -> np.ndarray:
    """In NumPy, so that the check shares no op with the graph that it checks."""
    rows = output_rows(own_outputs(model, views), len(views))
    if activation == "softmax":
        rows = np.exp(rows - np.logaddexp.reduce(rows, 1, keepdims=True))
    elif activation == "sigmoid":
        rows = np.exp(-np.logaddexp(0, -rows))
    return rows if rows.shape[1] > 1 else np.hstack([1 - rows, rows])


def check_probabilities(what: str, found: Any, expected: np.ndarray, tolerance: float = TOLERANCE) -> None:
    # Without an activation, the scores can be of any size.
    _agree(what, found, expected, tolerance * max(1, np.abs(expected).max()))


def check_outputs(
    folder: Path,
    requests: dict[str, Any],
    reference: Reference | None,
    frozen: Frozen,
    interface: ExportRecord,
) -> None:
    """Compare each signature, in a new process, with `frozen`, or its probabilities with a `reference`."""
    release()
    command = processes.command("keras_resnet.serving.session", folder)
    loaded = subprocess.run(command, env=processes.environment(**LEAN_ALLOCATOR), capture_output=True)
    check_child(loaded.returncode, loaded.stderr.decode(errors="replace"))
    if loaded.returncode:
        cause = loaded.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {loaded.returncode}"]
        raise UserError(f"Nothing was exported: the server's loader fails on this model. {cause[-1]}")
    outputs, task, preprocessing = (
        json.loads(loaded.stdout.splitlines()[-1]),
        task_of(interface),
        interface.preprocessing,
    )

    pictures = [decode(content, preprocessing.jpeg_dct) for content in requests["serving_default"]["image_bytes"]]
    batches = (tf.constant(picture[None]) for picture in pictures)
    views = tf.concat(
        [graph_images.view(batch, preprocessing, exact=not isinstance(task, ImageLevel)) for batch in batches], 0
    )
    _agree(
        "resizing", np.abs(views - np.stack([centre_view(picture, preprocessing) for picture in pictures])).mean(), 0, 1
    )
    tolerance = TOLERANCE if interface.precision == "float32" else BFLOAT16_TOLERANCE
    own, features = map(np.asarray, frozen.light_function()(views))
    expected = reference(views) if reference else own
    if isinstance(task, ImageLevel):
        _agree("embed", outputs["embed"]["features"], features, tolerance * np.abs(features).max())
    for signature, shown in ("serving_default", list(range(len(pictures)))), ("serve_pixels", [0] * len(pictures)):
        # A detector may find nothing in these pictures, so its numbers come from the signature that gives them all.
        source, rows = ("dense", shown) if not isinstance(task, ImageLevel) else (signature, slice(None))
        given = np.array(outputs[source]["probabilities"], np.float32)[rows]
        check_probabilities(source, given, expected[shown], tolerance)
        for index, picture in enumerate(shown):
            row = {name: values[index] for name, values in outputs[signature].items()}
            if not task.matches(row, given[index], pictures[picture].shape[:2]):
                raise UserError(
                    f"Nothing was exported: the labels and scores of {signature} don't follow from its probabilities."
                )


def _agree(what: str, found: Any, expected: Any, tolerance: float) -> None:
    gap = np.abs(np.subtract(found, expected, dtype=float)).max()
    if not gap <= tolerance:
        raise UserError(f"Nothing was exported: {what} differs from the trained model by {gap:.3g}.")
