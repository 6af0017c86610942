"""Label image files and folders, or find the objects in them."""

import argparse
import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from keras_resnet.cli.options import MODEL_HELP, add_json, add_own_model, add_precision, own_model_options, say
from keras_resnet.console import note, progress
from keras_resnet.errors import UserError
from keras_resnet.runtime.processes import load_backend_quietly
from keras_resnet.tasks import Detect, ImageLevel, require

if TYPE_CHECKING:
    from keras_resnet.inference.predictions import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; with --server, the model's name there")
    parser.add_argument("paths", metavar="PATH", nargs="*", type=Path, help="image files, or folders of them")
    parser.add_argument("--top", type=int, default=5, metavar="K", help="classes per image; a detector gives all boxes")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write a row for each image, or each box, here")
    parser.add_argument("--explain", type=Path, metavar="DIR", help="write a Grad-CAM overlay of each image here")
    parser.add_argument("--embeddings", type=Path, metavar="FILE.npz", help="write each image's features here")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="write each image with a detector's boxes here")
    parser.add_argument("--coco", type=Path, metavar="FILE.json", help="write all detections here, as COCO results")
    parser.add_argument(
        "--coco-ids", type=Path, metavar="ANNOTATIONS", help="COCO file with the ids to use (default: the run's data)"
    )
    parser.add_argument("--server", metavar="URL", help="ask TF Serving's REST port, such as http://localhost:8501")
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS", help="for each request to the server")
    add_precision(parser)
    add_own_model(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from keras_resnet.inference import predictions
    from keras_resnet.inference.pictures import PictureFolder, draw_boxes

    if arguments.server and "/v1/models/" in arguments.server and Path(arguments.model).is_file():
        arguments.paths.insert(0, Path(arguments.model))
    _check_flags(arguments)
    predictions.check_targets(arguments.csv, arguments.embeddings, arguments.coco)
    files, folder = predictions.image_files(arguments.paths), arguments.explain or arguments.draw
    if pictures := folder and PictureFolder(folder, "explanation" if arguments.explain else "drawing"):
        files = pictures.photos_among(files)
    results: Iterable[Result]
    if arguments.server:
        from keras_resnet.serving.client import predict_remotely

        results = predict_remotely(arguments.server, arguments.model, files, arguments.top, arguments.timeout)
        class_names, preprocessing = [], None
    else:
        load_backend_quietly()
        from keras_resnet.inference.load import load
        from keras_resnet.inference.runtimes import FEATURES

        model = load(arguments.model, precision=arguments.precision, **own_model_options(arguments))
        class_names, preprocessing = model.class_names, model.preprocessing
        for flag, kind in {"explain": ImageLevel, "embeddings": ImageLevel, "draw": Detect, "coco": Detect}.items():
            if getattr(arguments, flag):
                require(model.task, kind, f"--{flag}")
        features = model.stream(Path, files, FEATURES) if arguments.embeddings else ()
        coco = arguments.coco and predictions.CocoResults(files, class_names, arguments.coco_ids, model.run)
        results = model.results(files, arguments.top)
    if arguments.explain:
        maps = model.heat_maps()
        results = pictures.added_to(results, preprocessing, lambda pixels, _: maps.prepare(pixels), maps.draw)
    elif arguments.draw:
        results = pictures.added_to(results, preprocessing, partial(draw_boxes, class_names=class_names))

    results = _printed(results, len(files), arguments.json)
    if arguments.csv:
        predictions.write_predictions(arguments.csv, results)
    if arguments.coco:
        coco.write(arguments.coco, results)
    if arguments.embeddings:
        predictions.write_embeddings(arguments.embeddings, files, features)
    return int(not all(result.task for result in results))


def _printed(results: Iterable["Result"], count: int, as_json: bool) -> list["Result"]:
    done = []
    with progress("Predicting", count) as bar:
        for result in results:
            done.append(result)
            line, picture = result.line, result.line.get("explanation") or result.line.get("drawing")
            bar.clear()
            if not result.task:
                note(f"error: {line['file']}: {line['error']}")
            elif as_json:
                print(json.dumps(line), flush=True)
            else:
                warning = " (unlike the training images)" if line.get("unfamiliar") else ""
                words = result.task.in_words(line, result.class_names)
                say(f"{line['file']}: {words}{warning}" + (f" -> {picture}" if picture else ""))
            bar.update()
    return done


def _check_flags(arguments: argparse.Namespace) -> None:
    if not arguments.paths or arguments.top < 1:
        raise UserError("Give a MODEL and at least one PATH, and a --top of 1 or more.")
    if arguments.server and arguments.precision:
        raise UserError("A server runs the precision of its export. Give --precision to `export`.")
    if arguments.server and (arguments.explain or arguments.embeddings):
        raise UserError("--explain and --embeddings need the model itself. Give its run, without --server.")
    if arguments.server and arguments.coco:
        raise UserError("--coco needs the model's classes and its unsure boxes too. Give its run, without --server.")
    if arguments.coco_ids and not arguments.coco:
        raise UserError("--coco-ids gives the ids for --coco. Add --coco FILE.json.")
    for flag, folder in ("--explain", arguments.explain), ("--draw", arguments.draw):
        if folder and folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. Give {flag} a folder.")
