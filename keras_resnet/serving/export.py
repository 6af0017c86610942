"""Export a model as the next version under a base folder."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import keras

from keras_resnet import processes
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.console import note
from keras_resnet.data.class_names import relabelled
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.errors import UserError
from keras_resnet.inference.load import ModelLike
from keras_resnet.inference.run_data import run_data
from keras_resnet.serving import deploy
from keras_resnet.serving.publish import publish
from keras_resnet.serving.subject import Subject, subject_of

FORMATS = ("savedmodel", "onnx", "litert")


def export(
    model: keras.Model | ModelLike,
    base: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: dict[str, Any] | None = None,
    format: str = "savedmodel",
    int8: bool = False,
    data: DataLike | None = None,
) -> Path:
    """Write, check and publish the next version under `base`, and return its folder.

    Args:
        model: a Keras model on pixels from 0 to 255, a run, a search or a hub name.
        class_names: by default the run's own, or the classes' numbers.
        preprocessing: changes to `height`, `width`, `crop_fraction`, `interpolation` and `antialias`.
        format: "savedmodel", "onnx" or "litert".
        int8: quantize an ONNX or LiteRT export, calibrated on training images.
        data: where those images are, if not where the run found them.
    """
    if format not in FORMATS:
        raise UserError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}.")
    if int8 and format == "savedmodel":
        raise UserError("TF Serving runs float32. For int8, choose the format onnx or litert.")
    require_tensorflow()
    subject, folder = subject_of(model, class_names, preprocessing), Path(base).expanduser()
    if keras.backend.backend() != "tensorflow":
        return _export_elsewhere(subject, folder, format, int8, data)
    return _export(subject, folder, format, int8, data)


def require_tensorflow() -> None:
    if not find_spec("tensorflow"):
        raise UserError("Exporting needs TensorFlow. Copy the run to a machine that has it, and export it there.")


def _export(subject: Subject, base: Path, kind: str, int8: bool, data: DataLike | None) -> Path:
    from keras_resnet.serving.writers import write_version

    dataset = None if kind == "savedmodel" else _reference_data(subject, data, required=int8)
    write = partial(write_version, subject, kind, int8, dataset)
    if kind != "savedmodel":
        # Not a bare number, which a server that watches the base would try to load.
        return publish(base, write, f"{kind}-")
    named = Path(os.path.abspath(base))  # noqa: PTH100  (a link keeps the name that the user gave it)
    in_root, config = deploy.is_model_root(named.parent), named.parent / deploy.CONFIG
    if config.is_file():
        deploy.with_model(config.read_text(encoding="utf-8"), named.name, config)
    version = publish(base, write)
    if in_root:
        deploy.register(named)
    return version


def _reference_data(subject: Subject, data: DataLike | None, *, required: bool) -> Dataset | None:
    if run := subject.run:
        try:
            return run_data(run, data)
        except UserError as error:
            if required or data is not None:
                raise
            note(f"Accuracy is not measured. {error}")
    elif data is not None:
        dataset = open_data(data)
        if "train" not in dataset.splits:
            raise UserError(f"{dataset.source} has no training images to calibrate on.")
        return relabelled(dataset, subject.class_names or dataset.class_names)
    elif required:
        raise UserError("int8 is calibrated on training images. Give them with --data.")
    return None


def _export_elsewhere(subject: Subject, base: Path, kind: str, int8: bool, data: DataLike | None) -> Path:
    """A process has one backend, so a model from JAX is exported by a new one."""
    if not isinstance(data, str | os.PathLike | None):
        raise UserError("On JAX, give `data` as a path: save the arrays to an .npz file.")
    with tempfile.TemporaryDirectory() as scratch:
        subject.model.save(Path(scratch) / "model.keras")
        request = [
            subject.class_names,
            dict(subject.preprocessing),
            subject.source,
            str(base),
            kind,
            int8,
            data and str(data),
        ]
        (Path(scratch) / "request.json").write_text(json.dumps(request), encoding="utf-8")
        environment = processes.environment(KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="")
        done = subprocess.run(processes.command(__name__, scratch), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise UserError((done.stderr.strip().splitlines() or [f"The export ended with status {done.returncode}."])[-1])
    return base / done.stdout.splitlines()[-1]


def _serve_request(scratch: Path) -> None:
    names, how, source, base, *options = json.loads((scratch / "request.json").read_bytes())
    model = keras.saving.load_model(scratch / "model.keras", compile=False)
    try:
        print(_export(Subject(model, names, Preprocessing.of(how), source), Path(base), *options).name)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve_request(Path(sys.argv[1]))
