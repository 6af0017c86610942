"""Fill a version's folder in each format, and check it. Needs the TensorFlow backend."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.stored import ExportRecord, library_versions
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.decoded import centre_views, sample_views
from keras_resnet.data.views import centre_view
from keras_resnet.errors import UserError
from keras_resnet.inference.exported import FILES, METADATA, open_export
from keras_resnet.serving import verify
from keras_resnet.serving.formats import portable, saved_model
from keras_resnet.serving.graph.activation import choose_activation, with_activation
from keras_resnet.serving.graph.frozen import Frozen, fold, in_float32, trace
from keras_resnet.serving.latency import median_ms
from keras_resnet.serving.request import ExportRequest

CALIBRATION_IMAGES = 200
COMPARED_IMAGES = 2000
# Of those, how many also go through the Keras model, which is slower.
VERIFIED_IMAGES = 8


def frozen_classifier(request: ExportRequest) -> tuple[Frozen, verify.Reference]:
    """The graph to export, and the Keras model's own outputs, which it has to match."""
    samples = verify.own_outputs(request.model, _sample_views(request.interface.preprocessing))
    output = trace(request.model, request.interface.preprocessing.shape)
    activation = choose_activation(request, output, samples)
    frozen = fold(with_activation(output, activation, samples.shape[1]))
    return frozen, partial(verify.own_probabilities, request.model, activation)


def write_version(request: ExportRequest, kind: str, int8: bool, data: Dataset | None, folder: Path) -> None:
    preprocessing, run = request.interface.preprocessing, request.run
    # A GPU's TensorFloat-32 would make the reference less exact than the export.
    with in_float32(request.model), tf.device("CPU"):
        frozen, reference = frozen_classifier(request)
        network = frozen.function()
        classes = network.outputs[0].shape[1]
        names = request.interface.class_names or tuple(map(str, range(classes)))
        if len(names) != classes:
            raise UserError(f"The model has {classes} classes, but {len(names)} class names were given.")
        metrics = {key: value for key, value in run.metrics.items() if key not in ("val", "test")} if run else {}
        interface = dict(request.interface.replace(class_names=names))
        record = ExportRecord.of(
            interface
            | {
                "format": kind,
                "int8": int8,
                "source": request.source,
                "metrics": metrics,
                "versions": library_versions(),
            }
        )
        record.write(folder / METADATA)
        if kind != "savedmodel":
            comparison = _write_portable(frozen, reference, record, data, folder)
            record.replace(metrics=metrics | {"export": comparison}).write(folder / METADATA)
            return
        requests = saved_model.warm_up_requests(preprocessing)
        try:
            saved_model.write(frozen, record, folder)
            saved_model.write_warm_up(folder, requests)
        except tf.errors.OpError as error:
            raise UserError(f"Nothing was exported: writing to {folder.parent} failed ({error.message}).") from None
        verify.check_ops(folder)
        verify.check_outputs(folder, requests, reference, network, record)


def _sample_views(preprocessing: Preprocessing) -> np.ndarray:
    return np.stack([centre_view(image, preprocessing) for image in saved_model.sample_images(preprocessing)])


def _write_portable(
    frozen: Frozen, reference: verify.Reference, record: ExportRecord, data: Dataset | None, folder: Path
) -> dict[str, Any]:
    """Write the file, then run it beside the Keras model and the float32 network."""
    preprocessing, path = record.preprocessing, folder / FILES[record.format]
    calibration = (
        sample_views(data.splits["train"], preprocessing, CALIBRATION_IMAGES) if record.int8 and data else None
    )
    portable.WRITERS[record.format](frozen, path, calibration)

    exported, network = open_export(folder), frozen.function(outputs=1)
    split = (data.splits.get("val") or data.splits["train"]) if data else None
    if split:
        views, split = centre_views(split.sample(COMPARED_IMAGES), preprocessing)
    else:
        views = _sample_views(preprocessing)
    ours = np.concatenate([exported.probabilities([view]) for view in views])
    exact = np.concatenate([network(tf.constant(view[None], tf.float32))[0] for view in views])
    # Quantized scores are inexact, so there the network that was quantized has to match.
    verified = (exact if record.int8 else ours)[:VERIFIED_IMAGES]
    verify.check_probabilities(record.format, verified, reference(views[:VERIFIED_IMAGES]))
    task, gap = exported.task, float(np.abs(ours - exact).max())
    agreement = float(task.hits(ours, task.decisions(exact)).mean())
    if not (agreement >= 0.8 if record.int8 else gap <= verify.TOLERANCE):
        raise UserError(
            f"Nothing was exported: it agrees with float32 on {agreement:.0%} of images, and is off by {gap:.3g}."
        )
    first = tf.constant(views[0][None], tf.float32)
    comparison = {
        "megabytes": path.stat().st_size / 1e6,
        "float32_megabytes": frozen.graph.ByteSize() / 1e6,
        "latency_ms": median_ms(lambda: exported.probabilities([views[0]])),
        "float32_latency_ms": median_ms(lambda: network(first)),
        "agreement": agreement,
        "images": len(views),
    }
    if split:
        for prefix, probabilities in ("", ours), ("float32_", exact):
            comparison[prefix + task.metric] = task.score(probabilities, task.targets(split.labels))[task.metric]
    return comparison
