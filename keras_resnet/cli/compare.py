"""Score several models side by side, with their latency and a paired test."""

import argparse
import json
from typing import Any

from keras_resnet.cli.evaluate import add_models_and_data, counted, print_weakest, scored_part
from keras_resnet.cli.options import MODEL_HELP, given, own_model_options, print_table, say
from keras_resnet.config.data import DataOptions
from keras_resnet.config.settings import METRIC_HELP
from keras_resnet.left_out import some_of
from keras_resnet.runtime.processes import load_backend_quietly
from keras_resnet.tasks import TASKS, ranking_note
from keras_resnet.tasks.metrics import Metric

NAMED_CLASSES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_models_and_data(parser, f"two or more, each {MODEL_HELP}")
    parser.add_argument("--metric", metavar="NAME", help=METRIC_HELP)


def run(arguments: argparse.Namespace) -> None:
    load_backend_quietly()
    from keras_resnet.inference.load import load, own_model
    from keras_resnet.search.compare import compare

    # The flags for a .keras file don't concern a run beside it.
    names, flags = arguments.models, own_model_options(arguments)
    opened = [load(name) if (own := own_model(name)) is None else load(own, **flags) for name in names]
    result = compare(opened, arguments.data, names=names, metric=arguments.metric, **given(arguments, DataOptions))
    if arguments.json:
        print(json.dumps(result))
        return
    task, metric, models = TASKS[result["task"]], result["metric"], result["models"]
    columns = {
        "model": [each["model"] for each in models],
        "images": [each["count"] for each in models],
        task.metrics[metric].title: [task.metrics[metric].describe(each) for each in models],
        **{own.title: [own.format(each[key]) for each in models] for key, own in task.metrics.items() if key != metric},
    }
    if any(each["missing_classes"] for each in models):
        columns["on shared classes"] = [task.metrics[metric].format(each["shared"][metric]) for each in models]
    columns["ms an image"] = [f"{each['latency_ms']:.2f}" for each in models]
    columns["against the best"] = [_verdict(each["against_best"], task.metrics[metric]) for each in models]
    say(f"Scored {scored_part(result)}: {result['count']} images")
    print_table(list(columns), zip(*columns.values(), strict=True))
    shared = counted({"count": result["shared_count"], "groups": result["shared_groups"]})
    say(f"{ranking_note(task, metric, bool(arguments.metric))} The paired test scores all models on the same {shared}.")
    if baseline := task.baseline(next(each for each in models if each["against_best"] is None), "the best model"):
        say(baseline)
    for each in models:
        print_weakest(each["model"], task, each)
        if missing := each["missing_classes"]:
            say(f"{each['model']} lacks {some_of(missing, NAMED_CLASSES)}, and is scored on the rest.")


def _verdict(test: dict[str, Any] | None, metric: Metric) -> str:
    if test is None:
        return "best"
    if metric.key == "top1":
        gap = f"{test['only_this_right']} won, {test['only_best_right']} lost"
    else:
        gap = f"{100 * test['difference']:+.1f} points" if metric.is_share else f"{test['difference']:+.3g}"
    return f"{'no clear difference' if test['tied'] else 'worse'} ({gap}, p = {test['p_value']:.2g})"
