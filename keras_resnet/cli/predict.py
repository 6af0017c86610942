"""Classify image files and folders."""

import argparse
import json
from pathlib import Path

from keras_resnet.cli.options import MODEL_HELP, add_json, say
from keras_resnet.console import note, progress
from keras_resnet.errors import UserError
from keras_resnet.startup import load_backend_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; with --server, the model's name there")
    parser.add_argument("paths", metavar="PATH", nargs="*", type=Path, help="image files, or folders of them")
    parser.add_argument("--top", type=int, default=5, metavar="K", help="classes per image (default 5)")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write each image's best class here")
    parser.add_argument("--server", metavar="URL", help="ask TF Serving's REST port, such as http://localhost:8501")
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS", help="for each request to the server")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from keras_resnet.inference import predict

    model, paths = arguments.model, arguments.paths
    if arguments.server and "/v1/models/" in arguments.server and Path(model).is_file():
        paths = [Path(model), *paths]
    if not paths or arguments.top < 1:
        raise UserError("Give a MODEL and at least one PATH, and a --top of 1 or more.")
    files = predict.image_files(paths)
    if arguments.csv:
        predict.check_csv_target(arguments.csv)
    if arguments.server:
        from keras_resnet.serving.client import ask_server

        answers = ask_server(arguments.server, model, files, arguments.top, arguments.timeout)
    else:
        load_backend_quietly()
        from keras_resnet.inference.load import load

        answers = predict.answers(load(model), files, arguments.top)

    rows = []
    with progress("Predicting", len(files)) as bar:
        for answer in answers:
            rows.append(answer)
            bar.clear()
            if "error" in answer:
                note(f"error: {answer['file']}: {answer['error']}")
            elif arguments.json:
                print(json.dumps(answer), flush=True)
            else:
                pairs = zip(answer["labels"], answer["scores"], strict=True)
                say(f"{answer['file']}: " + "; ".join(f"{label} {score:.1%}" for label, score in pairs))
            bar.update()
    if arguments.csv:
        predict.write_answers(arguments.csv, rows)
    return int(any("error" in row for row in rows))
