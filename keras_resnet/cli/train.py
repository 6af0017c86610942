"""Train a network and keep it in a run folder."""

import argparse
import json

from keras_resnet.cli.evaluate import counted, print_weakest
from keras_resnet.cli.options import DATA_HELP, add_job, given, say
from keras_resnet.config.settings import TrainSettings
from keras_resnet.runs import Run
from keras_resnet.runtime.processes import keep_freed_memory, load_backend_quietly
from keras_resnet.tasks import ranking_note, task_of

PARTS = {"val": "Validation", "test": "Test"}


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
    task = task_of(result.record.model)
    metric = result.metrics.get("metric", task.metric)
    for part, title in PARTS.items():
        if scores := result.metrics.get(part):
            how = ", each scored out of fold" if part == "val" and result.metrics.get("out_of_fold") else ""
            say(f"{title} {task.metrics[metric]}: {task.metrics[metric].describe(scores)} on {counted(scores)}{how}")
            for key, name in task.metrics.items():
                if key != metric and key in scores:
                    say(f"{title} {name}: {task.metrics[key].describe(scores)}")
            if baseline := task.baseline(scores):
                say(f"  {baseline}")
    print_run_classes(result)
    if metric != task.metric:
        say(ranking_note(task, metric, "metric" in result.record.given_settings))
    say(f"Report: {result.folder / 'report.html'}")


def print_run_classes(result: Run) -> None:
    if part := next((part for part in reversed(PARTS) if part in result.metrics), None):
        print_weakest(f"{PARTS[part]} images", type(task_of(result.record.model)), result.metrics[part])
