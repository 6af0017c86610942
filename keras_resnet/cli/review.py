"""List a run's images that are probably mislabelled, worst first."""

import argparse
import json

from keras_resnet.cli.options import add_json, print_table, say
from keras_resnet.errors import UserError
from keras_resnet.runtime.processes import load_backend_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run or a search")
    parser.add_argument("--top", type=int, default=40, metavar="K", help="rows to print; --json has all")
    parser.add_argument("--data", metavar="DATA", help="the run's data, if it has moved")
    parser.add_argument("--weights", metavar="MODEL", help="the run or hub name whose features judge the labels")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.top < 1:
        raise UserError("Give a --top of 1 or more.")
    load_backend_quietly()
    from keras_resnet.tasks.image_level import Suspect
    from keras_resnet.training.review import review

    result = review(arguments.folder, arguments.data, weights=arguments.weights)
    if arguments.json:
        print(json.dumps(result))
        return
    suspects = result["suspects"]
    say(f"{len(suspects)} of {result['count']} images get another answer from a model that has not seen them.")
    if suspects:
        rows = [
            (each["file"], Suspect.words(each["label"]), Suspect.words(each["suggested"]), f"{each['confidence']:.1%}")
            for each in suspects[: arguments.top]
        ]
        print_table(("file", "label", "suggested", "confidence"), rows)
        if len(suspects) > len(rows):
            say(f"--top {len(suspects)} lists all.")
        if result["page"]:
            say(f"Some are just hard, so look before you relabel: {result['page']}")
