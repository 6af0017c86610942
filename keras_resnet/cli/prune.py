"""Drop a run's least useful blocks until it meets a size or latency limit."""

import argparse

from keras_resnet.cli.options import add_settings, given, say
from keras_resnet.cli.train import print_run
from keras_resnet.config.study import PruneSettings
from keras_resnet.runtime.processes import load_backend_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help="a run or a search")
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the pruned run")
    parser.add_argument("--data", metavar="DATA", help="the run's data, if it has moved")
    add_settings(parser, PruneSettings)


def run(arguments: argparse.Namespace) -> None:
    load_backend_quietly()
    from keras_resnet.studies.prune import prune

    result = prune(arguments.model, arguments.out, data=arguments.data, **given(arguments, PruneSettings))
    say(f"Pruned to stages {result.record.settings.architecture.stages}: {result.metrics['parameters']:,} parameters")
    print_run(result)
