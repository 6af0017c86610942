"""Print a network's stages, shapes, parameters and multiply-adds."""

import argparse
import json
from dataclasses import asdict

from keras_resnet.cli.options import add_json, add_settings, given, print_table, say
from keras_resnet.config.architecture import NetworkOptions
from keras_resnet.config.settings import SUMMARY_DEPTH
from keras_resnet.errors import UserError
from keras_resnet.runtime.processes import load_backend_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, NetworkOptions)
    parser.add_argument(
        "--size", type=int, metavar="PX", help="side of the input (default: 224, or 32 for three stages)"
    )
    parser.add_argument("--channels", type=int, choices=(1, 3), default=3, help="of the input")
    parser.add_argument("--classes", type=int, metavar="N", help="outputs (default: 1000, or 10 for three stages)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.size is not None and arguments.size < 1:
        raise UserError(f"--size must be 1 or more, not {arguments.size}.")
    options = NetworkOptions.of(
        ({} if arguments.stages else {"depth": SUMMARY_DEPTH}) | given(arguments, NetworkOptions)
    )
    architecture = options.architecture(arguments.size)
    side = arguments.size or architecture.usual_side
    load_backend_quietly()
    from keras_resnet.builders import ResNet
    from keras_resnet.models.backbone import parts, total

    model = ResNet(input_shape=(side, side, arguments.channels), classes=arguments.classes, **dict(architecture))
    if arguments.json:
        print(json.dumps({**asdict(total(model)), "name": model.name, "parts": [asdict(p) for p in parts(model)]}))
        return
    say(
        f"{model.name}: {'+'.join(map(str, architecture.stages))} {architecture.block} blocks, "
        f"shortcut {architecture.shortcut}, {architecture.version}, input {side}x{side}x{arguments.channels}"
    )
    rows = [*parts(model), total(model)]
    print_table(
        ("part", "output", "parameters", "multiply-adds"),
        ((p.name, "x".join(map(str, p.shape)), f"{p.parameters:,}", f"{p.multiply_adds:,}") for p in rows),
    )
