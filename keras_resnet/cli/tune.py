"""Search depth, shortcut type, weights and size, and keep the winner as an ordinary run."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from keras_resnet.cli.export import describe
from keras_resnet.cli.options import DATA_HELP, add_job, given, print_table, say
from keras_resnet.cli.train import print_run_classes
from keras_resnet.config.search import SearchSettings
from keras_resnet.console import note
from keras_resnet.runs import Run
from keras_resnet.runtime.forkserver import started_early
from keras_resnet.runtime.processes import load_backend_quietly

if TYPE_CHECKING:
    from keras_resnet.search.tune import Search


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--dry-run", action="store_true", help="list the trials with their estimated cost")
    add_job(parser, SearchSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = SearchSettings.gather(arguments.config, given(arguments, SearchSettings))
    with started_early("keras_resnet.search.trial"):
        load_backend_quietly()
        from keras_resnet.search.tune import tune

        search = tune(arguments.data, arguments.out, dry_run=arguments.dry_run, **settings.given(SearchSettings))
    if arguments.json:
        print(json.dumps(search.result))
    else:
        print_search(search)
    if settings.export and "export" in search.result:
        describe(Path(search.result["export"]), note if arguments.json else say)


def print_search(search: "Search") -> None:
    report = search.report
    if search.trials:
        print_table(*report.table(search.trials))
    if search.best:
        winner = Run.open(search)
        say(f"Winner: {search.best['name']}, kept in {search.best['run']}")
        for score in report.winners_scores():
            say(f"  {score.title}: {score.value}" + (f" ({score.remark})" if score.remark else ""))
        if baseline := report.baseline(winner):
            say(f"  {baseline}")
        print_run_classes(winner)
        say(f"Report: {search.folder / 'report.html'}")
    for line in report.lines():
        say(line)
