"""How `--help` looks: a short usage line, groups of flags, and examples."""

import argparse
from collections.abc import Iterable
from typing import Any

from rich.text import Text
from rich_argparse import RichHelpFormatter

PROGRAM = "keras-resnet"
# By command. A test parses each one.
EXAMPLES = {
    "": (
        "train photos/ --out runs/photos",
        "predict runs/photos new-photos/",
        "export runs/photos saved_models/photos",
    ),
    "train": ("train photos/ --out runs/photos", "train digits --out runs/digits --depth 20 --epochs 10"),
    "tune": (
        "tune photos/ --out runs/search --export saved_models/photos",
        "tune digits --out runs/demo --depths 8,14 --shortcuts A,B",
        "tune boxes/ --out runs/detectors --max-latency-ms 60",
    ),
    "evaluate": ("evaluate runs/photos --data photos/", "evaluate runs/a runs/b --data photos/ --crops 10"),
    "predict": (
        "predict runs/photos rose.jpg --top 3",
        "predict runs/photos new-photos/ --csv answers.csv",
        "predict runs/boxes new-photos/ --draw drawn/ --coco results.json",
    ),
    "export": ("export runs/photos saved_models/photos", "export runs/photos exports/photos --format onnx --int8"),
    "review": ("review runs/photos", "review runs/photos --top 100"),
    "compare": ("compare runs/old runs/new --data photos/",),
    "summary": ("summary --depth 50 --shortcut D", "summary --stages 3,3,3 --size 32"),
    "study": ("study degradation digits --depths 20,56", "study lesion runs/digits --data digits"),
    "study degradation": ("study degradation digits --depths 20,56",),
    "study shortcuts": ("study shortcuts digits --depth 20",),
    "study responses": ("study responses runs/plain runs/residual --data digits",),
    "study lesion": ("study lesion runs/digits --data digits",),
    "study paths": ("study paths runs/digits --data digits",),
    "study cost": ("study cost --out runs/cost",),
    "prune": ("prune runs/digits --out runs/small --max-params 200000",),
}


class Formatter(RichHelpFormatter):
    group_name_formatter = str.capitalize
    help_markup = text_markup = False

    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, max_help_position=30, **options)

    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], groups: Iterable[Any], prefix: str | None = None
    ) -> None:
        """Only what is required. Sixty optional flags would bury it, and the error that follows it."""
        actions = list(actions)
        shown = [action for action in actions if action.required or not action.option_strings]
        if len(shown) < len(actions):
            shown.append(argparse.Action(["options"], "options", nargs=0))
        super().add_usage(usage, shown, (), prefix)

    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        has_default = action.nargs != 0 and action.option_strings and action.default is not None
        return f"{text} (default: %(default)s)" if has_default and "default" not in text else text


class Parser(argparse.ArgumentParser):
    """The parser of the program and of each command."""

    def __init__(self, prog: str = PROGRAM, **options: Any) -> None:
        super().__init__(prog, formatter_class=Formatter, allow_abbrev=False, **options)
        if examples := EXAMPLES.get(prog.removeprefix(PROGRAM).strip()):
            heading = Text("Examples:" if examples[1:] else "Example:", "argparse.groups")
            lines = (f"\n  {PROGRAM} {example}" for example in examples)
            # A command that is not wrapped can be copied.
            self.epilog = Text.assemble(heading, *lines, no_wrap=True, overflow="ignore")  # type: ignore[assignment]
