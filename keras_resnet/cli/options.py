"""Flags from the fields of a settings record, and tables for standard output."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_resnet.config.architecture import NetworkOptions
from keras_resnet.config.data import SplitOptions
from keras_resnet.config.recipe import RecipeOptions
from keras_resnet.config.record import Record
from keras_resnet.config.search import SearchSettings
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.stored import Precision
from keras_resnet.console import printable

DATA_HELP = (
    "a folder of images with classes or boxes (VOC, COCO, YOLO, labelme, CSV), a CSV or text list, a COCO .json or "
    "YOLO .yaml file, a .zip or .npz file, tfds:NAME or digits"
)
MODEL_HELP = "a run, a search, an export, a .keras file, or a hub name such as timm/resnet18.a1_in1k"
NUMBER = re.compile(r"-|[-+]?[\d,.]+(e[-+]\d+)?%?")
# A table's column is its heading and then its cells. In a terminal, columns stand `GAP` apart.
Column = Sequence[str]
GAP = 3

# The settings that most commands give. Help lists them first, in this order, and then each group.
COMMON = ("depths", "shortcuts", "depth", "weights", "size", "epochs", "batch_size", "learning_rate", "export")
GROUPS = (
    ("data", SplitOptions.model_fields.keys() | {"resize"}),
    ("training", RecipeOptions.model_fields.keys() | {"seed", "metric"}),
    ("network", NetworkOptions.model_fields.keys()),
    ("speed and checkpoints", {"precision", "xla", "checkpoint_seconds"}),
)
SEARCH_GROUP = ("search", SearchSettings.model_fields.keys() - TrainSettings.model_fields.keys())
# Where a setting's type says too little. Any other is N, NUMBER, NAME or a list of them.
PLACEHOLDERS = {
    "ALPHA": ("mixup", "cutmix"),
    "BASE": ("export",),
    "CHAR": ("label_separator",),
    "COLUMN": ("image_column", "label_columns", "split_column", "group_column"),
    "FACTOR": ("width", "widths", "shortcut_scale"),
    "MINUTES": ("time_budget",),
    "MS": ("max_latency_ms",),
    "N": ("max_params",),
    "PIXELS": ("size", "sizes"),
    "RATE": ("learning_rate", "learning_rates", "weight_decay", "weight_decays", "dropout", "stochastic_depth"),
    "SECONDS": ("checkpoint_seconds",),
    "SHARE": ("val_fraction", "label_smoothing", "small_steps"),
    "SOURCE": ("weights", "weight_sets"),
}


def add_settings(parser: argparse.ArgumentParser, record: type[Record]) -> None:
    """Values stay text here: the record checks them, as it does those of a config file."""
    remaining = dict(record.model_fields)
    for name in COMMON:
        if name in remaining:
            parser.add_argument(_flag(name), **_described(name, remaining.pop(name)))
    groups = (SEARCH_GROUP, *GROUPS) if issubclass(record, SearchSettings) else GROUPS
    for title, members in groups:
        # A group of one flag is not worth its heading.
        if len(names := [name for name in remaining if name in members]) > 1:
            group = parser.add_argument_group(title)
            for name in names:
                group.add_argument(_flag(name), **_described(name, remaining.pop(name)))
    for name, field in remaining.items():
        parser.add_argument(_flag(name), **_described(name, field))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _described(name: str, field: FieldInfo) -> dict[str, Any]:
    text = field.description or ""
    if field.default not in (None, ()):
        text += f" (default: {field.default})"
    kinds = set(_kinds(field.annotation))
    kind = {"action": argparse.BooleanOptionalAction} if bool in kinds else {"metavar": _placeholder(name, kinds)}
    return {"help": text.replace("%", "%%"), **kind}


def _kinds(annotation: Any) -> Iterator[Any]:
    """A type and all that it is made of."""
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]:
        yield from _kinds(argument)


def _placeholder(name: str, kinds: set[Any]) -> str:
    by_type = "N" if int in kinds else "NUMBER" if float in kinds else "NAME"
    word = next((word for word, names in PLACEHOLDERS.items() if name in names), by_type)
    return f"{word},..." if Ellipsis in kinds else word


def add_job(parser: argparse.ArgumentParser, record: type[Record]) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the results; the same command resumes")
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON file of settings, which flags override")
    add_json(parser)
    add_settings(parser, record)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_precision(parser: argparse.ArgumentParser) -> None:
    text = "bfloat16 is faster on processors that have it, and is compared with float32 (default: float32)"
    parser.add_argument("--precision", choices=get_args(Precision), help=text)


def add_own_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a .keras file of your own")
    group.add_argument("--class-names", metavar="NAME,...", help="its classes, in the order of its outputs")
    group.add_argument("--size", type=int, metavar="PIXELS", help="the side that it was trained at, if it takes any")
    text = "what to apply to its output (default: by its layers and loss)"
    group.add_argument("--activation", choices=("softmax", "sigmoid", "none"), help=text)


def own_model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_own_model`, as keywords of `load` and `export`."""
    names, size = arguments.class_names, arguments.size
    return {
        "class_names": None if names is None else [name.strip() for name in names.split(",")],
        "preprocessing": None if size is None else {"height": size, "width": size},
        "activation": arguments.activation,
    }


def given(arguments: argparse.Namespace, record: type[Record]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in record.model_fields and value is not None}


def say(text: str) -> None:
    print(printable(text), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers are aligned right. Nothing is cut off, and outside a terminal each row is one line."""
    cells = [[printable("-" if cell is None else str(cell).strip()) for cell in row] for row in (header, *rows)]
    console = Console(force_jupyter=False)
    if not console.is_terminal:
        console.width = sys.maxsize
    with console.capture() as captured:
        for number, columns in enumerate(_fitting(list(zip(*cells, strict=True)), console.width)):
            console.line(min(number, 1))
            console.print(_table(columns, ruled=console.is_terminal), crop=False)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def _fitting(columns: Sequence[Column], width: int) -> Iterator[list[Column]]:
    """A table that is too wide goes on below, with its first column repeated."""
    part = list(columns[:2])
    for column in columns[2:]:
        if sum(max(map(cell_len, each)) + GAP for each in (*part, column)) - GAP > width:
            yield part
            part = part[:1]
        part.append(column)
    yield part


def _table(columns: Sequence[Column], *, ruled: bool) -> Table:
    """Every cell is a `Text`, because Rich would read a plain string as markup."""
    table = Table(box=box.SIMPLE_HEAD if ruled else None, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        numeric = index > 0 and all(NUMBER.fullmatch(cell) for cell in column[1:])
        longest_word = max((cell_len(word) for cell in column for word in cell.split()), default=1)
        table.add_column(Text(column[0]), justify="right" if numeric else "left", min_width=longest_word)
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*map(Text, row))
    return table
