"""The checks that a SavedModel passes before it gets a version number."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_resnet import processes
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.decoding import decode
from keras_resnet.data.views import centre_view
from keras_resnet.errors import UserError
from keras_resnet.serving import graph_images
from keras_resnet.serving.deploy import OLDEST_SERVER

TOLERANCE = 5e-3
PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
HALF_PRECISION = {tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum}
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


def check_ops(folder: Path) -> None:
    graph = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    functions = graph.library.function
    for node in [*graph.node, *(node for function in functions for node in function.node_def)]:
        if problem := _unservable(node):
            raise UserError(f"Nothing was exported: TF Serving can't run {node.name} ({node.op}), which {problem}.")


def _unservable(node: Any) -> str | None:
    if node.op.startswith("Xla") or ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b):
        return "needs XLA"
    if node.op in PYTHON_OPS:
        return "calls Python"
    if any({value.type, *value.list.type} & HALF_PRECISION for value in node.attr.values()):
        return "works in half precision"
    if node.op in NEWER_OPS or NEWER_ATTRIBUTES.get(node.op, set()) & set(node.attr):
        return f"is newer than TF Serving {OLDEST_SERVER}"
    return None


def check_answers(
    folder: Path, requests: dict[str, Any], model: Any, network: Any, class_names: Sequence[str], how: Preprocessing
) -> None:
    """Compare each signature, in a new process, with the trained `model`, and the features with `network`."""
    loaded = subprocess.run(
        processes.command("keras_resnet.serving.session", folder), env=processes.environment(), capture_output=True
    )
    if loaded.returncode:
        cause = loaded.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {loaded.returncode}"]
        raise UserError(f"Nothing was exported: the server's loader fails on this model. {cause[-1]}")
    answers = json.loads(loaded.stdout.splitlines()[-1])

    pictures = [decode(content) for content in requests["embed"]["image_bytes"]]
    pictures.append(requests["serve_pixels"]["images"][0])
    views = tf.concat([graph_images.view(tf.constant(picture[None]), how) for picture in pictures], 0)
    _agree("resizing", np.abs(views - np.stack([centre_view(picture, how) for picture in pictures])).mean(), 0, 1)
    expected, features = np.asarray(model(views)), np.asarray(network(views)[1])
    for signature, rows in ("serving_default", expected[:-1]), ("serve_pixels", expected[-1:]):
        answer = answers[signature]
        _agree(signature, answer["probabilities"], rows, TOLERANCE)
        best = [class_names[index] for index in np.argmax(answer["probabilities"], 1)]
        if [labels[0] for labels in answer["labels"]] != best:
            raise UserError(f"Nothing was exported: the labels of {signature} are not those of its best scores.")
    _agree("embed", answers["embed"]["features"], features[:-1], TOLERANCE * np.abs(features).max())


def _agree(what: str, found: Any, expected: Any, tolerance: float) -> None:
    gap = np.abs(np.subtract(found, expected, dtype=float)).max()
    if not gap <= tolerance:
        raise UserError(f"Nothing was exported: {what} differs from the trained model by {gap:.3g}.")
