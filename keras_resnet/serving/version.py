"""Publish a model as a new version, in a process whose backend is TensorFlow."""

import os
from pathlib import Path

from keras_resnet.console import note
from keras_resnet.data.class_names import relabelled
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.errors import UserError
from keras_resnet.inference.exported import remember_source
from keras_resnet.inference.precision import why_bfloat16_is_slow
from keras_resnet.inference.run_data import run_data
from keras_resnet.serving import deploy
from keras_resnet.serving.publish import publish
from keras_resnet.serving.request import ExportRequest
from keras_resnet.serving.writers import write_version


def add_version(request: ExportRequest, base: Path, kind: str, int8: bool, data: DataLike | None) -> Path:
    compared = kind != "savedmodel" or request.precision != "float32" or data is not None
    dataset = _reference_data(request, data, required=int8) if compared else None
    if request.precision == "bfloat16" and (reason := why_bfloat16_is_slow(on_cpu=True)):
        note(f"{reason}, so the latency is that of an emulation. Serve this export only where bfloat16 is native.")

    def write(folder: Path) -> None:
        write_version(request, kind, int8, dataset, folder)
        if run := request.run:
            remember_source(folder, run)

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


def _reference_data(request: ExportRequest, data: DataLike | None, *, required: bool) -> Dataset | None:
    if run := request.run:
        try:
            return run_data(run, data)
        except UserError as error:
            if required or data is not None:
                raise
            note(f"Accuracy is not measured. {error}")
    elif data is not None:
        dataset = open_data(data, classes=request.interface.class_names, task=request.interface.task)
        if "train" not in dataset.splits:
            raise UserError(f"{dataset.source} has no training images to calibrate on.")
        return relabelled(dataset, request.interface.class_names or dataset.class_names)
    elif required:
        raise UserError("int8 is calibrated on training images. Give them with --data.")
    return None
