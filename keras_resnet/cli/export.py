"""Write, check and publish a model as the next version under BASE."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from keras_resnet.cli.options import MODEL_HELP, say
from keras_resnet.config.stored import ExportFormat, ExportRecord
from keras_resnet.runtime.startup import load_backend_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP.replace(" an export,", ""))
    parser.add_argument("base", metavar="BASE", help="the folder of versions, such as saved_models/flowers")
    parser.add_argument("--format", type=str.lower, choices=get_args(ExportFormat), default="savedmodel")
    parser.add_argument("--int8", action="store_true", help="quantize an ONNX or LiteRT export")
    parser.add_argument("--data", metavar="DATA", help="images to calibrate on, if the run's own have moved")


def run(arguments: argparse.Namespace) -> None:
    load_backend_quietly()
    from keras_resnet.serving.export import export

    describe(export(arguments.model, arguments.base, format=arguments.format, int8=arguments.int8, data=arguments.data))


def describe(version: Path, show: Callable[[str], None] = say) -> None:
    from keras_resnet.inference.exported import METADATA
    from keras_resnet.serving.deploy import instructions
    from keras_resnet.tasks import task_of

    show(f"Exported {version}")
    record = ExportRecord.read(version / METADATA)
    measured, task = record.metrics.get("export"), task_of(record)
    if measured is None:
        for line in instructions(version.parent):
            show(line)
        return
    show(f"Size: {measured['megabytes']:.1f} MB (float32 in TensorFlow: {measured['float32_megabytes']:.1f})")
    show(f"Latency: {measured['latency_ms']:.2f} ms (float32 in TensorFlow: {measured['float32_latency_ms']:.2f})")
    if task.metric in measured:
        show(
            f"Its {task.metric_title}: {measured[task.metric]:.1%} (float32: {measured[f'float32_{task.metric}']:.1%})"
        )
    show(f"Same prediction as float32 on {measured['agreement']:.1%} of {measured['images']} images")
