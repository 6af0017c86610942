"""Export a model as the next version under a base folder."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, get_args

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.stored import ExportFormat, ExportRecord, Precision, library_versions
from keras_resnet.console import note
from keras_resnet.data.dataset import Dataset, relabelled
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import Activation, LossInput, check_no_activation, loss_input
from keras_resnet.inference.fitted import run_data
from keras_resnet.inference.keras_runtime import KerasRuntime, why_bfloat16_is_slow
from keras_resnet.inference.load import ModelLike, check_choices, load, own_model
from keras_resnet.inference.own_model import changed, check_habits, own_interface, with_answers
from keras_resnet.inference.runtimes import remember_source
from keras_resnet.runs import Run
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.serving import deploy
from keras_resnet.serving.session import EXHAUSTED, OUT_OF_MEMORY, run_module
from keras_resnet.tasks import ImageLevel, task_of

FORMATS = get_args(ExportFormat)


class Origin(NamedTuple):
    """Where a model is from. None of it is written into the export."""

    run_folder: str | None = None
    # Whether it is the user's own, and then what was asked to be applied to its output, and what its loss takes.
    own: bool = False
    activation: Activation | None = None
    loss: LossInput | None = None


@own_random_state()
def export(
    model: ModelLike,
    base: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: dict[str, Any] | None = None,
    activation: Activation | None = None,
    format: ExportFormat = "savedmodel",
    int8: bool = False,
    precision: Precision | None = None,
    data: DataLike | None = None,
) -> Path:
    """Write, check and publish the next version under `base`, and return its folder.

    Args:
        model: a Keras model on pixels from 0 to 255, a .keras file, a run, a search or a hub name.
        class_names: by default the run's or the pretrained classifier's own, or the classes' numbers.
        preprocessing: changes to `height`, `width`, `crop_fraction`, `pad`, `interpolation`, `antialias`,
            `jpeg_dct` and `pixel_range`.
        activation: "softmax", "sigmoid" or "none", to be applied to the model's output. By default the model's graph
            and its compiled loss decide.
        format: "savedmodel", "onnx" or "litert".
        int8: quantize an ONNX or LiteRT export, calibrated on training images.
        precision: "bfloat16" for a SavedModel whose server has the instructions. By default "float32".
        data: where the images to calibrate and compare on are, if not where the run found them. For a Keras
            model, its training data, which gives a SavedModel the output `unfamiliar`.
    """
    if format not in FORMATS:
        raise UserError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}.")
    if int8 and format == "savedmodel":
        raise UserError("TF Serving runs float32 or bfloat16. For int8, choose the format onnx or litert.")
    if precision == "bfloat16" and format != "savedmodel":
        raise UserError("Only a SavedModel can be bfloat16. For a faster ONNX or LiteRT file, choose int8.")
    check_choices(precision, activation)
    require_tensorflow()
    network, interface, origin = _open(model, class_names, preprocessing or {}, activation)
    if not all(np.isfinite(weight).all() for weight in network.get_weights() if weight.dtype.kind == "f"):
        raise UserError("The model's weights are not finite, so its training diverged. Nothing was exported.")
    if int8 and format == "litert" and not isinstance(task_of(interface), ImageLevel):
        raise UserError(
            "LiteRT's int8 doesn't apply to a detector: it would round the boxes' corners to 8 bits as well. "
            "Leave out int8, or choose the format onnx."
        )
    options = {"format": format, "int8": int8, "precision": precision or "float32", "versions": library_versions()}
    add_version = _add_version if keras.backend.backend() == "tensorflow" else _add_version_in_new_process
    try:
        return add_version(network, ExportRecord.of(dict(interface) | options), origin, Path(base).expanduser(), data)
    except Exception as error:
        if not isinstance(error, UserError) and any(sign in f"{type(error).__name__}: {error}" for sign in EXHAUSTED):
            raise UserError(OUT_OF_MEMORY) from None
        raise


def require_tensorflow() -> None:
    if not find_spec("tensorflow"):
        raise UserError("Exporting needs TensorFlow. Copy the run to a machine that has it, and export it there.")


def _open(
    model: ModelLike, class_names: Sequence[str] | None, changes: dict[str, object], activation: Activation | None
) -> tuple[keras.Model, ModelInterface, Origin]:
    if (own := own_model(model)) is not None:
        return own, own_interface(own, class_names, changes), Origin(None, True, activation, loss_input(own))
    predictor = load(model)
    if not isinstance(predictor.runtime, KerasRuntime):
        raise UserError(f"{model} is an export already. Export the run that it came from.")
    interface = changed(predictor.interface, class_names, changes)
    interface.preprocessing.check_grey_or_colour()
    if predictor.own:
        own, applied, _ = predictor.own
        check_habits(own, interface.preprocessing)
        return own, interface, Origin(None, True, activation or applied, loss_input(own))
    check_no_activation(activation)
    return predictor.model, interface, Origin(str(predictor.run.folder.resolve()) if predictor.run else None)


def _add_version(model: keras.Model, record: ExportRecord, origin: Origin, base: Path, data: DataLike | None) -> Path:
    from keras_resnet.serving.writers import write_version

    run = Run.open(origin.run_folder) if origin.run_folder else None
    compared = record.format != "savedmodel" or record.precision != "float32" or data is not None
    dataset = _reference_data(record, run, data) if compared else None
    if origin.own:
        model, interface, _ = with_answers(model, record.interface, origin.activation, origin.loss)
        record = record.replace(class_names=interface.class_names)
    if run:
        # Only numbers, because the tables of a run may name its files.
        record = record.replace(metrics={key: x for key, x in run.metrics.items() if isinstance(x, int | float)})
    if record.precision == "bfloat16" and (reason := why_bfloat16_is_slow(on_cpu=True)):
        note(f"{reason}, so the latency is that of an emulation. Serve this export only where bfloat16 is native.")

    def write(folder: Path) -> None:
        write_version(model, record, run, dataset, folder)
        if run:
            remember_source(folder, run)

    if record.format == "savedmodel":
        return deploy.publish_for_server(base, write)
    # Not a bare number, which a server that watches the base would try to load.
    return deploy.publish(base, write, f"{record.format}-")


def _reference_data(record: ExportRecord, run: Run | None, data: DataLike | None) -> Dataset | None:
    if run:
        try:
            return run_data(run, data)
        except UserError as error:
            if record.int8 or data is not None:
                raise
            note(f"Accuracy is not measured. {error}")
    elif data is not None:
        dataset = open_data(data, classes=record.class_names, task=record.task)
        if "train" not in dataset.splits:
            raise UserError(f"{dataset.source} has no training images to calibrate on.")
        return relabelled(dataset, record.class_names or dataset.class_names)
    elif record.int8:
        raise UserError("int8 is calibrated on training images. Give them with --data.")
    return None


def _add_version_in_new_process(
    model: keras.Model, record: ExportRecord, origin: Origin, base: Path, data: DataLike | None
) -> Path:
    """A process has one backend, so a model on JAX is exported by a new one."""
    if not isinstance(data, str | os.PathLike | None):
        raise UserError("On JAX, give `data` as a path: save the arrays to an .npz file.")
    with tempfile.TemporaryDirectory() as name:
        scratch, request = Path(name), [record.model_dump(mode="json"), origin, str(base), data and str(data)]
        model.save(scratch / "model.keras")
        (scratch / "request.json").write_text(json.dumps(request), encoding="utf-8")
        (scratch / "notes.txt").touch()
        try:
            return base / run_module(__name__, scratch, KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="")
        finally:
            for line in (scratch / "notes.txt").read_text(encoding="utf-8").splitlines():
                note(line)


def _main(scratch: Path) -> None:
    record, origin, base, data = json.loads((scratch / "request.json").read_bytes())
    # The loss may be the user's own code, and `origin` has its meaning.
    model = keras.saving.load_model(scratch / "model.keras", compile=False)
    try:
        # Apart from TensorFlow's own logging, which goes to the real standard error.
        with (scratch / "notes.txt").open("w", encoding="utf-8") as notes, redirect_stderr(notes):
            print(_add_version(model, ExportRecord.of(record), Origin(*origin), Path(base), data).name)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
