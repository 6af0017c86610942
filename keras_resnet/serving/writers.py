"""Fill a version's folder in any format, and compare it with float32. Needs the TensorFlow backend."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.config.stored import ExportRecord
from keras_resnet.console import tracked, working
from keras_resnet.data.cache import with_signatures
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.parallel import in_batches
from keras_resnet.data.statistics import centre_views, sample_views
from keras_resnet.data.views import synthetic_views
from keras_resnet.errors import UserError
from keras_resnet.inference.familiarity import REFERENCE_IMAGES, Familiarity
from keras_resnet.inference.frozen import Frozen, freeze
from keras_resnet.inference.keras_runtime import in_float32
from keras_resnet.inference.runtimes import FEATURES, FILES, METADATA, OUTPUT, RUNTIMES, Network
from keras_resnet.runs import Run
from keras_resnet.serving import portable, saved_model, verify
from keras_resnet.serving.latency import median_ms
from keras_resnet.serving.session import release_memory
from keras_resnet.tasks import Classify, task_of

CALIBRATION_IMAGES, COMPARED_IMAGES = 200, 2000
# Fewer are compared where their outputs would hold more numbers than this.
COMPARED_VALUES = 2**26
# Of those, how many also go through the Keras model, which is slower.
VERIFIED_IMAGES = 8


@working("Exporting and checking")
def write_version(
    model: keras.Model, record: ExportRecord, run: Run | None, data: Dataset | None, folder: Path
) -> None:
    """`model` gives the task's output."""
    task, preprocessing = task_of(record), record.preprocessing
    record.write(folder / METADATA)
    # A GPU's TensorFloat-32 would make the reference less exact than the export.
    with in_float32(model), tf.device("CPU"):
        frozen = freeze(model, preprocessing.shape)
        release_memory()
        if record.format == "savedmodel":
            served = frozen.in_bfloat16() if record.precision == "bfloat16" else frozen
            familiarity = Familiarity.read(run.folder) if run else None
            if data and not familiarity and isinstance(task, Classify):
                familiarity = _familiarity(frozen, record, data)
            saved_model.write(served, record, folder, familiarity)
            verify.check_ops(folder, record.precision)
            # The server has to match the bfloat16 network, which is then compared with float32.
            verify.check_signatures(folder, record, served, model if served is frozen else None)
            if served is frozen:
                return
            exported, megabytes = _as_served(served), served.megabytes
        else:
            path, train = folder / FILES[record.format], data.splits["train"] if record.int8 and data else None
            calibration = sample_views(train, preprocessing, CALIBRATION_IMAGES) if train else None
            portable.WRITERS[record.format](frozen, saved_model.output_name(task), path, calibration)
            exported, megabytes = RUNTIMES[record.format](folder, record).network(1), path.stat().st_size / 1e6
        figures = _compare(exported, _as_served(frozen), model, record, data)
    figures |= {"megabytes": megabytes, "float32_megabytes": frozen.megabytes}
    record.replace(metrics=record.metrics | {"export": figures}).write(folder / METADATA)


def _familiarity(frozen: Frozen, record: ExportRecord, data: Dataset) -> Familiarity | None:
    """For a model that has no such record of its own."""
    network = frozen.network()

    def features_of(images: Split) -> np.ndarray:
        views = tracked("Computing features", centre_views(images, record.preprocessing)[0], len(images))
        return np.concatenate([network(batch)[FEATURES] for batch in in_batches(views, 16)])

    splits = {part: split.sample(REFERENCE_IMAGES) for part, split in data.splits.items() if part != "test"}
    return Familiarity.of_splits({part: with_signatures(split) for part, split in splits.items()}, features_of)


def _as_served(frozen: Frozen) -> Network:
    function = frozen.function(outputs=1)
    return lambda views: {OUTPUT: function(tf.constant(np.stack(views), tf.float32))[0].numpy()}


def _compare(
    exported: Network, float32: Network, model: keras.Model, record: ExportRecord, data: Dataset | None
) -> dict[str, Any]:
    """Run an export beside the Keras model and the float32 network."""
    preprocessing, task, views = record.preprocessing, task_of(record), synthetic_views(record.preprocessing)
    # This decides whether the export is published, so it never sees the test split.
    if split := (data.splits.get("val") or data.splits["train"]) if data else None:
        fitting = COMPARED_VALUES // float32([views[0]])[OUTPUT].size
        views, split = centre_views(split.sample(min(COMPARED_IMAGES, max(fitting, 1))), preprocessing)
    ours, exact = (
        np.concatenate([network([view])[OUTPUT] for view in tracked(label, views, len(views))])
        for label, network in (("Running the export", exported), ("Running float32", float32))
    )
    # Rounded outputs are inexact, so there the network that was rounded has to match.
    rounded, expected = record.int8 or record.precision != "float32", verify.outputs_of(model, views[:VERIFIED_IMAGES])
    verify.check_output(record.format, task, (exact if rounded else ours)[:VERIFIED_IMAGES], expected)
    same, gap = task.agreement(ours, exact)
    # Among few images, one near tie is no fault.
    if not (gap <= verify.TOLERANCES[record.precision] or (rounded and same >= 0.8 and np.isfinite(gap))):
        raise UserError(f"Nothing was exported: {same:.0%} of its predictions are float32's, off by up to {gap:.3g}.")
    figures = {"agreement": same, "gap": gap, "images": len(views), "synthetic": not split}
    # A head that was scored out of fold has been fitted on the validation images, so their score would flatter.
    validates = data and data.splits.get("val") and not record.metrics.get("out_of_fold")
    for prefix, network, outputs in ("", exported, ours), ("float32_", float32, exact):
        figures[f"{prefix}latency_ms"] = median_ms(partial(network, [views[0]]))
        if split and validates:
            sizes = (getattr(each, "size", preprocessing.shape[:2]) for each in split.labels)
            answers = task.collect(list(map(task.answer, outputs, sizes)))
            figures[prefix + task.metric] = task.measure(answers, task.targets(split.labels), task.metric)
    return figures
