"""The checks that an export passes before it gets a version number."""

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
from keras_resnet.inference.frozen import Frozen
from keras_resnet.inference.runtimes import FEATURES, OUTPUT
from keras_resnet.serving import graph_images, session
from keras_resnet.serving.deploy import OLDEST_SERVER
from keras_resnet.serving.saved_model import GRAPH_FILE, output_name, warm_up_requests
from keras_resnet.tasks import ImageLevel, Task, task_of

# bfloat16's rounding depends on the kernel that is chosen for each batch size.
TOLERANCES = {"float32": 5e-3, "bfloat16": 5e-2}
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


def outputs_of(model: keras.Model, views: Any) -> np.ndarray:
    """From the model with its own variables: nothing is folded."""
    # An eager call would hold every layer's output at once.
    call = tf.function(lambda images: model(images, training=False), autograph=False)
    return np.asarray(call(tf.cast(views, tf.float32)))


def check_output(what: str, task: Task, found: Any, expected: np.ndarray, precision: Precision = "float32") -> None:
    """Every number must be near, for the output's size. The task then measures what matters to it, in its units."""
    _agree(what, found, expected, TOLERANCES[precision] * max(1, np.abs(expected).max()))
    _agree(what, task.agreement(found, expected)[1], 0, TOLERANCES[precision])


def check_signatures(folder: Path, record: ExportRecord, frozen: Frozen, model: keras.Model | None) -> None:
    """Compare each signature, in a new process, with `frozen`, and its output with that of `model` if there is one."""
    replies = session.replay_in_new_process(folder)
    task, preprocessing = task_of(record), record.preprocessing
    whole, files = isinstance(task, ImageLevel), warm_up_requests(record)["serving_default"]["image_bytes"]
    pictures = [decode(content, preprocessing.jpeg_dct) for content in files]
    views = np.concatenate([graph_images.view(tf.constant(x[None]), preprocessing, exact=not whole) for x in pictures])
    _agree("resizing", np.abs(views - [centre_view(picture, preprocessing) for picture in pictures]).mean(), 0, 1)
    own = frozen.network()(list(views))
    expected = own[OUTPUT] if model is None else outputs_of(model, views)
    if whole:
        tolerance = TOLERANCES[record.precision] * np.abs(own[FEATURES]).max()
        _agree("embed", replies["embed"][FEATURES], own[FEATURES], tolerance)
    for signature, shown in ("serving_default", list(range(len(pictures)))), ("serve_pixels", [0] * len(pictures)):
        # A detector may find nothing in these pictures, so its numbers come from the signature that gives them all.
        source, rows = (signature, slice(None)) if whole else ("dense", shown)
        given = np.array(replies[source][output_name(task)], np.float32)[rows]
        check_output(source, task, given, expected[shown], record.precision)
        for index, picture in enumerate(shown):
            row = {name: values[index] for name, values in replies[signature].items()}
            if not task.matches(row, given[index], pictures[picture].shape[:2]):
                raise UserError(f"Nothing was exported: what {signature} answers doesn't match the network's output.")


def _agree(what: str, found: Any, expected: Any, tolerance: float) -> None:
    gap = np.abs(np.subtract(found, expected, dtype=float)).max()
    if not gap <= tolerance:
        raise UserError(f"Nothing was exported: {what} differs from the trained model by {gap:.3g}.")
