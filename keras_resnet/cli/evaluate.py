"""Score a model, or an ensemble of several, on labelled images."""

import argparse
import json
from typing import Any

from keras_resnet.cli import options
from keras_resnet.cli.options import print_table, say
from keras_resnet.config.data import DataOptions
from keras_resnet.runtime.processes import load_backend_quietly
from keras_resnet.tasks import TASKS, Task

SHOWN_CLASSES = 10
SPLITS = {"test": "the test split", "val": "the validation split", "all": "all images, as the data has no splits"}


def scored_part(result: dict[str, Any]) -> str:
    if result.get("out_of_fold"):
        return "each image out of fold, as the run did"
    return "the images that were not fitted on" if result["fitted_left_out"] else SPLITS[result["split"]]


def counted(scores: dict[str, Any]) -> str:
    images, groups = scores["count"], scores.get("groups", scores["count"])
    return f"{images} images" + (f" in {groups} group{'s' * (groups > 1)}" if groups < images else "")


def print_weakest(title: str, task: type[Task], scores: dict[str, Any]) -> None:
    from keras_resnet.reports.page import weakest_first

    classes = weakest_first(scores["classes"], task)
    shown = f"the {SHOWN_CLASSES} weakest" if classes[SHOWN_CLASSES:] else "weakest first"
    say(f"{title} by {task.class_nouns[0]}, {shown}:")
    print_table(*task.class_table(scores | {"classes": classes[:SHOWN_CLASSES]}))


def add_models_and_data(parser: argparse.ArgumentParser, models_help: str) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help=models_help)
    parser.add_argument("--data", required=True, metavar="DATA", help=options.DATA_HELP)
    options.add_own_model(parser)
    options.add_settings(parser, DataOptions)
    options.add_json(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_models_and_data(parser, options.MODEL_HELP)
    parser.add_argument("--crops", type=int, choices=(1, 10), default=1, help="the centre crop, or the paper's ten")
    parser.add_argument("--multi-scale", action="store_true", help="whole images at the paper's five scales")
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    load_backend_quietly()
    from keras_resnet.inference.evaluate import evaluate
    from keras_resnet.inference.load import load

    own, views = options.own_model_options(arguments), {"crops": arguments.crops, "multi_scale": arguments.multi_scale}
    models = [load(each, precision=arguments.precision, **own) for each in arguments.models]
    result = evaluate(models, arguments.data, **views, **options.given(arguments, DataOptions))
    if arguments.json:
        print(json.dumps(result))
        return
    say(f"Scored {scored_part(result)}: {counted(result)}")
    task = TASKS[result["task"]]
    for line in task.summary(result):
        say(line)
    if result["ensemble"]:
        say(f"These are the scores of one ensemble, which averages {result['models']} models.")
    if result["trained_on"] is None:
        say("Whether the model trained on any of these images is not known.")
    else:
        say(f"The model trained on {result['trained_on']} of these images.")
    print_table(*task.class_table(result))
