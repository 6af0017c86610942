"""The `keras-resnet` command. Each verb imports its work only when it runs, so `--help` is quick."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from keras_resnet import __version__
from keras_resnet.cli.help import Parser
from keras_resnet.console import note
from keras_resnet.errors import UserError, is_disk_full
from keras_resnet.runtime.processes import configure_process

VERBS = ("train", "tune", "evaluate", "predict", "review", "compare", "export", "summary", "study", "prune")


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(description="Build, train, search and export residual networks.")
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(title="commands", required=True, metavar="COMMAND", prog=parser.prog)
    for verb in VERBS:
        module = import_module(f"{__name__}.{verb}")
        command = verbs.add_parser(verb, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, verb=verb)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    # `train` starts no child, and memory taken in one piece doesn't fragment.
    configure_process(share_gpu=arguments.verb != "train")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return arguments.run(arguments) or 0
    except UserError as error:
        note(f"error: {error}")
    except BrokenPipeError:
        sys.stderr.close()
    except OSError as error:
        note(f"error: {error}.{' Free some space, then run the same command again.' if is_disk_full(error) else ''}")
    except KeyboardInterrupt:
        note("Stopped. The same command carries on from here.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 1
