"""Fill a version's folder in each format, and check it. Needs the TensorFlow backend."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.config.stored import ExportRecord, library_versions
from keras_resnet.console import tracked, working
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.decoded import centre_views, sample_views, signed
from keras_resnet.data.parallel import in_batches
from keras_resnet.data.synthetic import synthetic_views
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import check_no_activation, choose_activation, output_rows
from keras_resnet.inference.exported import FILES, METADATA, open_export
from keras_resnet.inference.familiarity import REFERENCE_IMAGES, Familiarity
from keras_resnet.inference.graph.bfloat16 import in_bfloat16
from keras_resnet.inference.graph.bounds import bounds
from keras_resnet.inference.graph.frozen import Frozen, fold, freeze, trace
from keras_resnet.inference.interface import names_for
from keras_resnet.inference.precision import Network, agreement, in_float32
from keras_resnet.serving import verify
from keras_resnet.serving.formats import portable, saved_model
from keras_resnet.serving.graph.activation import with_activation
from keras_resnet.serving.latency import median_ms
from keras_resnet.serving.memory import release
from keras_resnet.serving.request import ExportRequest
from keras_resnet.tasks import Classify, ImageLabels, task_of

CALIBRATION_IMAGES = 200
COMPARED_IMAGES = 2000
# Fewer are compared where their outputs would hold more numbers than this.
COMPARED_VALUES = 2**26
# Of those, how many also go through the Keras model, which is slower.
VERIFIED_IMAGES = 8


def frozen_classifier(request: ExportRequest) -> tuple[Frozen, verify.Reference]:
    """The graph to export, and the Keras model's own outputs, which it has to match."""
    preprocessing = request.interface.preprocessing
    if not isinstance(task_of(request.interface), ImageLabels):
        check_no_activation(request.activation)
        return freeze(request.model, preprocessing.shape), partial(verify.own_outputs, request.model)
    views = synthetic_views(preprocessing)
    samples = output_rows(verify.own_outputs(request.model, views), len(views))
    output = trace(request.model, preprocessing.shape)
    activation = choose_activation(
        request.model, request.activation, request.loss_input, bounds(output), samples, "The export"
    )
    frozen = fold(with_activation(output, activation, samples.shape[1]))
    return frozen, partial(verify.own_probabilities, request.model, activation)


@working("Exporting and checking")
def write_version(request: ExportRequest, kind: str, int8: bool, data: Dataset | None, folder: Path) -> None:
    run = request.run
    familiarity = Familiarity.read(run.folder) if run else None
    # A GPU's TensorFloat-32 would make the reference less exact than the export.
    with in_float32(request.model), tf.device("CPU"):
        frozen, reference = frozen_classifier(request)
        release()
        served = in_bfloat16(frozen) if request.precision == "bfloat16" else frozen
        labels = isinstance(task_of(request.interface), ImageLabels)
        names = names_for(request.interface, frozen.columns) if labels else request.interface.class_names
        # Only numbers, because the tables of a run may name its files.
        metrics = {key: value for key, value in run.metrics.items() if isinstance(value, int | float)} if run else {}
        interface = dict(request.interface.replace(class_names=names))
        record = ExportRecord.of(
            interface
            | {
                "format": kind,
                "int8": int8,
                "precision": request.precision,
                "metrics": metrics,
                "versions": library_versions(),
            }
        )
        record.write(folder / METADATA)
        if data and not familiarity and kind == "savedmodel" and isinstance(task_of(record), Classify):
            familiarity = _familiarity(frozen, record, data)
        if kind != "savedmodel":
            exported, megabytes = _write_portable(frozen, record, data, folder)
        elif served is frozen:
            _write_saved_model(served, reference, record, folder, familiarity)
            return
        else:
            # The server has to match the bfloat16 network, which is then compared with float32.
            _write_saved_model(served, None, record, folder, familiarity)
            exported, megabytes = _as_served(served), served.megabytes
        comparison = _compare(exported, frozen, reference, record, data) | {"megabytes": megabytes}
        record.replace(metrics=metrics | {"export": comparison}).write(folder / METADATA)


def _familiarity(frozen: Frozen, record: ExportRecord, data: Dataset) -> Familiarity | None:
    """For a model that has no such record of its own."""
    run = frozen.runner()

    def features_of(images: Split) -> np.ndarray:
        views = centre_views(images, record.preprocessing)[0]
        return np.concatenate(
            [run(batch)[1] for batch in in_batches(tracked("Computing features", views, len(views)), 16)]
        )

    sampled = {part: signed(split.sample(REFERENCE_IMAGES)) for part, split in data.splits.items() if part != "test"}
    return Familiarity.of_splits(sampled, features_of)


def _write_saved_model(
    frozen: Frozen,
    reference: verify.Reference | None,
    record: ExportRecord,
    folder: Path,
    familiarity: Familiarity | None,
) -> None:
    requests = saved_model.warm_up_requests(record)
    try:
        saved_model.write(frozen, record, folder, familiarity)
        saved_model.write_warm_up(folder, requests)
    except tf.errors.OpError as error:
        raise UserError(f"Nothing was exported: writing to {folder.parent} failed ({error.message}).") from None
    verify.check_ops(folder, record.precision)
    verify.check_outputs(folder, requests, reference, frozen, record)


def _write_portable(frozen: Frozen, record: ExportRecord, data: Dataset | None, folder: Path) -> tuple[Network, float]:
    """Give the file's network and its megabytes."""
    preprocessing, path = record.preprocessing, folder / FILES[record.format]
    calibration = (
        sample_views(data.splits["train"], preprocessing, CALIBRATION_IMAGES) if record.int8 and data else None
    )
    portable.WRITERS[record.format](frozen, path, calibration)
    return open_export(folder).probabilities, path.stat().st_size / 1e6


def _as_served(frozen: Frozen) -> Network:
    function = frozen.function(outputs=1)
    return lambda views: function(tf.constant(np.stack(views), tf.float32))[0].numpy()


def _compare(
    exported: Network, frozen: Frozen, reference: verify.Reference, record: ExportRecord, data: Dataset | None
) -> dict[str, Any]:
    """Run an export beside the Keras model and the float32 network."""
    preprocessing, task, network = record.preprocessing, task_of(record), _as_served(frozen)
    # This decides whether the export is published, so it never sees the test split.
    split = (data.splits.get("val") or data.splits["train"]) if data else None
    if split:
        fitting = COMPARED_VALUES // network(list(synthetic_views(preprocessing)))[0].size
        views, split = centre_views(split.sample(min(COMPARED_IMAGES, max(fitting, 1))), preprocessing)
    else:
        views = synthetic_views(preprocessing)
    ours, exact = (
        np.concatenate([run([view]) for view in tracked(label, views, len(views))])
        for label, run in (("Running the export", exported), ("Running float32", network))
    )
    # Rounded scores are inexact, so there the network that was rounded has to match.
    rounded = record.int8 or record.precision != "float32"
    verified = (exact if rounded else ours)[:VERIFIED_IMAGES]
    verify.check_probabilities(record.format, verified, reference(views[:VERIFIED_IMAGES]))
    comparison = agreement(task, ours, exact)
    same, gap = comparison["agreement"], comparison["gap"]
    # Among few images, one near tie is no fault.
    tolerance = verify.TOLERANCE if record.precision == "float32" else verify.BFLOAT16_TOLERANCE
    if not (gap <= tolerance or (rounded and same >= 0.8 and np.isfinite(gap))):
        compared = "the predictions"
        raise UserError(f"Nothing was exported: it agrees with float32 on {same:.0%} of {compared}, off by {gap:.3g}.")
    comparison |= {
        "synthetic": not split,
        "float32_megabytes": frozen.megabytes,
        "latency_ms": median_ms(lambda: exported([views[0]])),
        "float32_latency_ms": median_ms(lambda: network([views[0]])),
    }
    # A head that was scored out of fold has been fitted on the validation images, so their score would flatter.
    if split and data and data.splits.get("val") and not record.metrics.get("out_of_fold"):
        for prefix, probabilities in ("", ours), ("float32_", exact):
            sizes = (getattr(each, "size", preprocessing.shape[:2]) for each in split.labels)
            answers = list(map(task.answer, probabilities, sizes))
            comparison[prefix + task.metric] = task.measure(
                task.collect(answers), task.targets(split.labels), task.metric
            )
    return comparison
