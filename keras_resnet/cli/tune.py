"""Search depth, shortcut type, weights and size, and keep the winner as an ordinary run."""

import argparse
import json
from pathlib import Path
from typing import Any

from keras_resnet.cli.export import describe
from keras_resnet.cli.options import DATA_HELP, add_job, given, print_table, say
from keras_resnet.cli.train import print_run_classes
from keras_resnet.config.search import SearchSettings
from keras_resnet.console import note
from keras_resnet.runs import Run
from keras_resnet.runtime.forkserver import started_early
from keras_resnet.runtime.startup import load_backend_quietly

# Each column's key, heading and format. A column is shown if any trial has a value for it.
COLUMNS = (
    ("name", "trial", "{}"),
    ("depth", "depth", "{}"),
    ("shortcut", "shortcut", "{}"),
    ("pretrained", "pretrained", "{}"),
    ("status", "status", "{}"),
    ("val_{metric}", "val {title}", "{:.2%}"),
    ("val_{metric}_interval", "95% interval", "{0[0]:.1%} to {0[1]:.1%}"),
    ("against_winner", "against the winner", "{}"),
    ("parameters", "parameters", "{:,}"),
    ("multiply_adds", "multiply-adds", "{:,}"),
    ("latency_ms", "latency ms", "{:.2f}"),
    ("train_seconds", "training s", "{:.0f}"),
    ("estimated_seconds", "estimated s", "{:.0f}"),
    ("cause", "cause", "{}"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--dry-run", action="store_true", help="list the trials with their estimated cost")
    add_job(parser, SearchSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = SearchSettings.gather(arguments.config, given(arguments, SearchSettings))
    with started_early("keras_resnet.search.child"):
        load_backend_quietly()
        from keras_resnet.search.tune import tune

        chosen = settings.given(SearchSettings)
        result = tune(arguments.data, arguments.out, dry_run=arguments.dry_run, **chosen).result
    if arguments.json:
        print(json.dumps(result))
    else:
        _print_result(result, Path(arguments.out))
    if settings.export and "export" in result:
        describe(Path(result["export"]), note if arguments.json else say)


def _print_result(result: dict[str, Any], folder: Path) -> None:
    from keras_resnet.reports.search_report import against_winner, winners_baseline, winners_scores
    from keras_resnet.tasks import scoring_of

    trials, best, (task, metric) = result["trials"], result["best"], scoring_of(result)
    trials = [row | {"against_winner": against_winner(row)} for row in trials]
    named = [
        (key.format(metric=metric), heading.format(title=task.metrics[metric]), style)
        for key, heading, style in COLUMNS
    ]
    # The other scores follow the ranking score's interval.
    after = 1 + [key for key, *_ in named].index(f"val_{metric}_interval")
    named[after:after] = [(f"val_{key}", str(title), "{:.2%}") for key, title in task.metrics.items() if key != metric]
    if columns := [column for column in named if any(row.get(column[0]) for row in trials)]:
        print_table(
            [heading for _, heading, _ in columns],
            ([None if row.get(key) is None else style.format(row[key]) for key, _, style in columns] for row in trials),
        )
    if "estimated_seconds" in result:
        say(f"About {result['estimated_seconds'] / 60:.1f} minutes of training steps, plus each trial's start-up.")
    if best:
        say(f"Winner: {best['name']}, kept in {best['run']}")
        for score in winners_scores(best, task, metric):
            say(f"  {score.title}: {score.value:.2%}" + (f" ({score.remark})" if score.remark else ""))
        if baseline := winners_baseline(best, task):
            say(f"  {baseline}")
        print_run_classes(Run.open(folder))
        say(f"Report: {folder / 'report.html'}")
    for line in [*([best["reason"]] if best and "reason" in best else []), *result["notes"]]:
        say(line)
