"""Export a model as the next version under a base folder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import keras

from keras_resnet.config.stored import ExportFormat, Precision
from keras_resnet.data.sources import DataLike
from keras_resnet.errors import UserError
from keras_resnet.inference.activation import Activation, check_activation
from keras_resnet.inference.load import ModelLike
from keras_resnet.inference.precision import check_precision
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.serving.handover import export_in_new_process
from keras_resnet.serving.memory import reporting_exhaustion
from keras_resnet.serving.request import request_for
from keras_resnet.tasks import ImageLevel, task_of

FORMATS = get_args(ExportFormat)


@own_random_state()
@reporting_exhaustion()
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
    check_precision(precision)
    if precision == "bfloat16" and format != "savedmodel":
        raise UserError("Only a SavedModel can be bfloat16. For a faster ONNX or LiteRT file, choose int8.")
    check_activation(activation)
    require_tensorflow()
    request, folder = request_for(model, class_names, preprocessing or {}, activation), Path(base).expanduser()
    if int8 and format == "litert" and not isinstance(task_of(request.interface), ImageLevel):
        raise UserError(
            "LiteRT's int8 doesn't apply to a detector: it would round the boxes' corners to 8 bits as well. "
            "Leave out int8, or choose the format onnx."
        )
    request = replace(request, precision=precision or "float32")
    if keras.backend.backend() != "tensorflow":
        return export_in_new_process(request, folder, format, int8, data)
    from keras_resnet.serving.version import add_version

    return add_version(request, folder, format, int8, data)


def require_tensorflow() -> None:
    if not find_spec("tensorflow"):
        raise UserError("Exporting needs TensorFlow. Copy the run to a machine that has it, and export it there.")
