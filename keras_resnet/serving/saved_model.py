"""Write the SavedModel: three signatures around one copy of the weights, and warm-up requests."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.views import sample_images
from keras_resnet.errors import UserError
from keras_resnet.inference.familiarity import Familiarity
from keras_resnet.inference.frozen import Frozen
from keras_resnet.inference.runtimes import FEATURES, OK, encoded
from keras_resnet.runtime.private import keep_control_flow_in_functions
from keras_resnet.serving import graph_images
from keras_resnet.serving.client import CLASS_NAMES
from keras_resnet.serving.graph_images import Tensor
from keras_resnet.serving.session import WARM_UP
from keras_resnet.tasks import ImageLevel, Task, task_of
from keras_resnet.tasks.base import UNFAMILIAR, Sizes

DECODERS = 4
GRAPH_FILE = "saved_model.pb"


def output_name(task: Task) -> str:
    """What an export calls the network's output. A detector's has corners too, but programs rely on this name."""
    return task.output if isinstance(task, ImageLevel) else "probabilities"


def write(frozen: Frozen, interface: ModelInterface, folder: Path, familiarity: Familiarity | None) -> None:
    """One flat graph. `tf.saved_model.save` would put the kernels into a function, of which servers keep copies."""
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        signatures = _signatures(partial(frozen.apply, kernels=frozen.empty_kernels()), interface, familiarity)
        described = v1.train.export_meta_graph(strip_default_attrs=True, collection_list=[])
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[described])
    (meta,) = saved.meta_graphs
    meta.meta_info_def.tags.append(tf.saved_model.SERVING)
    for name, signature in signatures.items():
        meta.signature_def[name].CopyFrom(signature)
    # tf.data sets the decoder up for each request. This way that covers only the branches that a file takes.
    keep_control_flow_in_functions(meta.graph_def)
    frozen.fill(meta.graph_def)
    (folder / GRAPH_FILE).write_bytes(saved.SerializeToString())
    try:
        _write_warm_up(folder, warm_up_requests(interface))
    except tf.errors.OpError as error:
        raise UserError(f"Nothing was exported: writing to {folder.parent} failed ({error.message}).") from None


def _signatures(
    network: Callable[[Tensor], list[Tensor]], interface: ModelInterface, familiarity: Familiarity | None
) -> dict[str, Any]:
    task, preprocessing = task_of(interface), interface.preprocessing
    whole = isinstance(task, ImageLevel)

    def run(views: Tensor) -> list[Tensor]:
        """The output, features, and for which images both are finite. The others get rows of zeros."""
        # oneDNN's kernels don't all take an empty batch.
        count = tf.shape(views)[0]
        outputs = [rows[:count] for rows in network(tf.pad(views, [[0, tf.maximum(1 - count, 0)]] + [[0, 0]] * 3))]
        ok = tf.logical_and(*(tf.reduce_all(tf.math.is_finite(x), list(range(1, x.shape.rank))) for x in outputs))
        return [*(tf.where(tf.reshape(ok, [-1] + [1] * (x.shape.rank - 1)), x, 0.0) for x in outputs), ok]

    def from_files(image_bytes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The output, features, the pictures' sizes, and which files have an answer. The others get zeros."""
        rows, views, sizes = _decode_each(image_bytes, preprocessing, exact=not whole)
        count = tf.size(image_bytes, tf.int64)
        *outputs, finite = run(views)
        ok = tf.scatter_nd(rows[:, None], tf.cast(finite, tf.int64), [count]) > 0
        output, features, sizes = (
            tf.ensure_shape(tf.math.unsorted_segment_sum(x, rows, count), [None, *x.shape[1:]])
            for x in (*outputs, sizes)
        )
        return output, features, sizes, tf.ensure_shape(ok, [None])

    def answers(output: Tensor, features: Tensor, sizes: Tensor, ok: Tensor) -> dict[str, Tensor]:
        flags = {OK: ok} | ({UNFAMILIAR: familiarity.serve(features) & ok} if familiarity else {})
        return task.serve(output, ok, Sizes(sizes, graph_images.resized_sizes(sizes, preprocessing))) | flags

    def serving_default(image_bytes: Tensor) -> dict[str, Tensor]:
        outputs, names = answers(*from_files(image_bytes)), list(interface.class_names)
        # The server can't be asked for metadata.json, and a client may want more than the best few labels.
        if whole and "labels" in outputs and outputs["labels"].shape[1] < len(names):
            outputs[CLASS_NAMES] = tf.tile([names], [tf.size(image_bytes), 1])
        return outputs

    def embed(image_bytes: Tensor) -> dict[str, Tensor]:
        _, features, _, ok = from_files(image_bytes)
        return {FEATURES: features, OK: ok}

    def dense(image_bytes: Tensor) -> dict[str, Tensor]:
        output, _, _, ok = from_files(image_bytes)
        return {output_name(task): output, OK: ok}

    def serve_pixels(images: Tensor) -> dict[str, Tensor]:
        output, features, ok = run(graph_images.view(images, preprocessing, exact=not whole))
        shape = tf.shape(images, tf.int64)
        sizes = tf.tile(shape[None, 1:3], [shape[0], 1])
        return answers(output, features, sizes, ok)

    v1 = tf.compat.v1
    files = {"image_bytes": v1.placeholder(tf.string, [None], "image_bytes")}
    pixels = {"images": v1.placeholder(tf.uint8, [None, None, None, preprocessing.channels], "images")}
    raw = embed if whole else dense
    signatures: list[tuple[Any, dict[str, Tensor]]] = [(serving_default, files), (raw, files), (serve_pixels, pixels)]
    return {
        function.__name__: meta_graph_pb2.SignatureDef(
            inputs=_described(inputs),
            outputs=_described(function(**inputs)),
            method_name=tf.saved_model.PREDICT_METHOD_NAME,
        )
        for function, inputs in signatures
    }


def _described(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        key: meta_graph_pb2.TensorInfo(name=x.name, dtype=x.dtype.as_datatype_enum, tensor_shape=x.shape.as_proto())
        for key, x in tensors.items()
    }


def _decode_each(image_bytes: Tensor, preprocessing: Preprocessing, *, exact: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that decode, their views and their sizes. Only tf.data can keep an op's error from the other rows."""

    @tf.autograph.experimental.do_not_convert
    def one(row: Tensor, content: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pixels = graph_images.decode(content, preprocessing)
        size = graph_images.original_size(content, pixels) if exact else tf.zeros(2, tf.int64)
        return row, graph_images.view(pixels[None], preprocessing, exact=exact)[0], size

    count = tf.size(image_bytes, tf.int64)
    # A blank last row, so that there is a batch even when nothing decodes.
    blank = tf.data.Dataset.from_tensors((count, tf.zeros(preprocessing.shape), tf.zeros(2, tf.int64)))
    decoded = tf.data.Dataset.from_tensor_slices((tf.range(count), image_bytes)).map(one, DECODERS).ignore_errors()
    batch = decoded.concatenate(blank).batch(count + 1)
    # The raw op skips the rewriting and autotuning that tf.data would repeat for every request.
    rows, views, sizes = tf.raw_ops.DatasetToSingleElement(
        dataset=tf.data.experimental.to_variant(batch),
        output_types=[tf.int64, tf.float32, tf.int64],
        output_shapes=[[None], [None, *preprocessing.shape], [None, 2]],
    )
    return rows[:-1], views[:-1], sizes[:-1]


def warm_up_requests(interface: ModelInterface) -> dict[str, dict[str, np.ndarray]]:
    """Each signature's inputs, which the server replays before it takes traffic, and so does our check."""
    preprocessing = interface.preprocessing
    samples = sample_images(preprocessing)
    # The first file holds the pixels that `serve_pixels` gets, in a batch as large, so that they round alike.
    pixels = samples[0][..., : preprocessing.channels]
    samples[0] = np.broadcast_to(pixels, samples[0].shape)
    files = np.array(list(map(encoded, samples, ("PNG", "JPEG", "PNG"))), object)
    return {
        "serving_default": {"image_bytes": files},
        "embed" if isinstance(task_of(interface), ImageLevel) else "dense": {"image_bytes": files},
        "serve_pixels": {"images": np.stack([pixels] * len(files))},
    }


def _write_warm_up(folder: Path, requests: dict[str, dict[str, Any]]) -> None:
    (folder / WARM_UP).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as writer:
        for signature, inputs in requests.items():
            request = predict_pb2.PredictRequest(inputs={name: tf.make_tensor_proto(x) for name, x in inputs.items()})
            request.model_spec.signature_name = signature
            log = prediction_log_pb2.PredictionLog(predict_log=prediction_log_pb2.PredictLog(request=request))
            writer.write(log.SerializeToString())
