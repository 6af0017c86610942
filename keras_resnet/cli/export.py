"""Write, check and publish a model as the next version under BASE."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from keras_resnet.cli.options import MODEL_HELP, add_own_model, add_precision, own_model_options, say
from keras_resnet.config.stored import ExportFormat, ExportRecord
from keras_resnet.runtime.processes import load_backend_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP.replace(" an export,", ""))
    parser.add_argument("base", metavar="BASE", help="the folder of versions, such as saved_models/flowers")
    formats = get_args(ExportFormat)
    parser.add_argument("--format", type=str.lower, choices=formats, default=formats[0], help="savedmodel: TF Serving")
    parser.add_argument("--int8", action="store_true", help="quantize an ONNX or LiteRT export")
    add_precision(parser)
    add_own_model(parser)
    parser.add_argument("--data", metavar="DATA", help="images to calibrate or compare on (default: the run's)")


def run(arguments: argparse.Namespace) -> None:
    load_backend_quietly()
    from keras_resnet.serving.export import export

    options = {name: getattr(arguments, name) for name in ("format", "int8", "precision", "data")}
    describe(export(arguments.model, arguments.base, **options, **own_model_options(arguments)))


def describe(version: Path, show: Callable[[str], None] = say) -> None:
    from keras_resnet.inference.runtimes import METADATA
    from keras_resnet.serving.deploy import instructions

    show(f"Exported {version}")
    record = ExportRecord.read(version / METADATA)
    if "export" in record.metrics:
        _compare(record, show)
    if record.format == "savedmodel":
        for line in instructions(version.parent):
            show(line)


def _compare(record: ExportRecord, show: Callable[[str], None]) -> None:
    from keras_resnet.tasks import task_of

    measured, task = record.metrics["export"], task_of(record)
    show(f"Size: {measured['megabytes']:.1f} MB (float32 in TensorFlow: {measured['float32_megabytes']:.1f})")
    show(f"Latency: {measured['latency_ms']:.2f} ms (float32 in TensorFlow: {measured['float32_latency_ms']:.2f})")
    if task.metric in measured:
        metric, scores = task.metrics[task.metric], (measured[task.metric], measured[f"float32_{task.metric}"])
        show(f"Validation {metric}: {metric.format(scores[0], 1)} (float32: {metric.format(scores[1], 1)})")
    show(f"Same prediction as float32 on {measured['agreement']:.1%}, over {measured['images']} images")
    if measured.get("synthetic"):
        show("Those images are synthetic. Give --data to compare on your own.")
