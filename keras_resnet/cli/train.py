"""Train a network and keep it in a run folder."""

import argparse
import json

from keras_resnet.cli.evaluate import counted
from keras_resnet.cli.options import DATA_HELP, add_job, given, print_table, say
from keras_resnet.config.settings import TrainSettings
from keras_resnet.runs import Run
from keras_resnet.runtime.allocator import keep_freed_memory
from keras_resnet.runtime.startup import load_backend_quietly

SHOWN_CLASSES = 10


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
    from keras_resnet.reports.run_report import weakest_first
    from keras_resnet.tasks import task_of

    task = task_of(result.record)
    metric = result.metrics.get("metric", task.metric)
    parts = {
        title: result.metrics[part]
        for part, title in (("val", "Validation"), ("test", "Test"))
        if part in result.metrics
    }
    for title, scores in parts.items():
        how = ", each scored out of fold" if title == "Validation" and result.metrics.get("out_of_fold") else ""
        say(f"{title} {task.metrics[metric]}: {task.describe(scores, metric)} on {counted(scores)}{how}")
        for key, name in task.metrics.items():
            if key != metric and key in scores:
                say(f"{title} {name}: {task.describe(scores, key)}")
        if baseline := task.baseline(scores):
            say(f"  {baseline}")
    if parts:
        title, scores = parts.popitem()
        classes = weakest_first(scores["classes"], task)
        order = f"the {SHOWN_CLASSES} weakest" if classes[SHOWN_CLASSES:] else "weakest first"
        say(f"{title} images by class, {order}:")
        print_table(*task.class_table(scores | {"classes": classes[:SHOWN_CLASSES]}))
        if metric != task.metric:
            say(task.ranking_note(metric, "metric" in result.record.given_settings))
    say(f"Report: {result.folder / 'report.html'}")
