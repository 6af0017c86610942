"""Run one of the paper's experiments."""

import argparse
import json
from pathlib import Path
from typing import Any

from keras_resnet.cli.options import DATA_HELP, add_json, add_settings, given, print_table, say
from keras_resnet.config.study import ModelStudySettings, TrainingStudySettings
from keras_resnet.runtime.processes import load_backend_quietly

TRAINING = {"degradation": "plain against residual nets, by depth", "shortcuts": "the kinds of shortcut, at one depth"}
OF_MODELS = {
    "responses": "each layer's output deviation and gradient norm",
    "lesion": "error with blocks dropped or swapped",
    "paths": "path counts and gradient by path length",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies = parser.add_subparsers(title="studies", prog=parser.prog, dest="study", required=True, metavar="NAME")
    for name, summary in {**TRAINING, **OF_MODELS, "cost": "parameters and multiply-adds beside VGG-19"}.items():
        study = studies.add_parser(name, help=summary, description=summary)
        if name in TRAINING:
            study.add_argument("data", metavar="DATA", help=DATA_HELP)
            add_settings(study, TrainingStudySettings)
        elif name in OF_MODELS:
            count = "+" if name == "responses" else 1
            study.add_argument("models", metavar="MODEL", nargs=count, help="a run, a search or a hub name")
            study.add_argument("--data", required=True, metavar="DATA", help=DATA_HELP)
            add_settings(study, ModelStudySettings)
        study.add_argument(
            "--out", type=Path, default=Path("runs", f"study-{name}"), metavar="DIR", help="folder for the results"
        )
        add_json(study)


def run(arguments: argparse.Namespace) -> None:
    result = _run(arguments)
    if arguments.json:
        print(json.dumps(result))
        return
    columns = list(dict.fromkeys(key for row in result["rows"] for key in row))
    cells = ([row.get(key) for key in columns] for row in result["rows"])
    print_table(columns, ([f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row] for row in cells))
    say(f"Report: {arguments.out / 'report.html'}")


def _run(arguments: argparse.Namespace) -> dict[str, Any]:
    name, kind = arguments.study, TrainingStudySettings if arguments.study in TRAINING else ModelStudySettings
    settings: Any = kind.of(given(arguments, kind))
    load_backend_quietly()
    from keras_resnet.studies.architectures import cost, training_study
    from keras_resnet.studies.trained_model import model_study

    if name in TRAINING:
        return training_study(name, arguments.data, arguments.out, settings)
    if name in OF_MODELS:
        return model_study(name, arguments.models, arguments.data, arguments.out, settings)
    return cost(arguments.out)
