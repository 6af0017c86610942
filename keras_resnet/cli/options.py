"""Flags from the fields of a settings record, and tables for standard output."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from keras_resnet.config.record import Record
from keras_resnet.config.stored import Precision
from keras_resnet.console import printable

DATA_HELP = "a folder of images, a CSV or text list, a .zip or .npz file, tfds:NAME or digits"
MODEL_HELP = "a run, a search, an export, or a hub name such as timm/resnet18.a1_in1k"


def add_settings(parser: argparse.ArgumentParser, record: type[Record]) -> None:
    """Values stay text here: the record checks them, as it does those of a config file."""
    for name, field in record.model_fields.items():
        switch = field.annotation in (bool, bool | None)
        kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if switch else {"metavar": "X"}
        parser.add_argument(f"--{name.replace('_', '-')}", help=field.description, **kind)


def add_job(parser: argparse.ArgumentParser, record: type[Record]) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the results; the same command resumes")
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON file of settings, which flags override")
    add_json(parser)
    add_settings(parser, record)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_precision(parser: argparse.ArgumentParser) -> None:
    text = "bfloat16 is faster on processors that have it, and is compared with float32"
    parser.add_argument("--precision", choices=get_args(Precision), help=text)


def given(arguments: argparse.Namespace, record: type[Record]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in record.model_fields and value is not None}


def say(text: str) -> None:
    print(printable(text), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [list(header), *([printable("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
