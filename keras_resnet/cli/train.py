"""Train a network and keep it in a run folder."""

import argparse
import json

from keras_resnet.cli.options import DATA_HELP, add_job, given, say
from keras_resnet.config.settings import TrainSettings
from keras_resnet.runs import Run
from keras_resnet.runtime.allocator import keep_freed_memory
from keras_resnet.runtime.startup import load_backend_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    add_job(parser, TrainSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = TrainSettings.gather(arguments.config, given(arguments, TrainSettings))
    keep_freed_memory()
    load_backend_quietly()
    from keras_resnet.training.train import train

    result = train(arguments.data, arguments.out, **settings.given(TrainSettings))
    if arguments.json:
        print(json.dumps({"run": str(result.folder), **result.metrics}))
    else:
        print_run(result)


def print_run(result: Run) -> None:
    from keras_resnet.tasks import task_of

    task = task_of(result.record)
    for part, title in ("val", "Validation"), ("test", "Test"):
        if scores := result.metrics.get(part):
            how = ", each scored out of fold" if part == "val" and result.metrics.get("out_of_fold") else ""
            say(f"{title} {task.metric_title}: {task.describe(scores)} on {scores['count']} images{how}")
    say(f"Report: {result.folder / 'report.html'}")
