"""Label image files and folders, or find the objects in them."""

import argparse
import json
from pathlib import Path

from keras_resnet.cli.options import MODEL_HELP, add_json, add_own_model, add_precision, own_model_options, say
from keras_resnet.console import note, progress
from keras_resnet.errors import UserError
from keras_resnet.runtime.startup import load_backend_quietly
from keras_resnet.tasks import Detect, ImageLevel, require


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
    from keras_resnet.inference import drawn, embeddings, predict
    from keras_resnet.inference.coco_results import CocoResults

    model, paths = arguments.model, arguments.paths
    if arguments.server and "/v1/models/" in arguments.server and Path(model).is_file():
        paths = [Path(model), *paths]
    if not paths or arguments.top < 1:
        raise UserError("Give a MODEL and at least one PATH, and a --top of 1 or more.")
    _check_flags(arguments)
    files, coco, embedder = predict.image_files(paths), None, None
    if pictures := arguments.draw and drawn.drawings_in(arguments.draw):
        files = pictures.photos_among(files)
    if arguments.server:
        from keras_resnet.serving.client import predict_remotely

        predictions = predict_remotely(arguments.server, model, files, arguments.top, arguments.timeout)
        if pictures:
            predictions = drawn.with_drawings(predictions, pictures)
    else:
        load_backend_quietly()
        from keras_resnet.inference.load import load

        classifier = load(model, precision=arguments.precision, **own_model_options(arguments))
        if arguments.explain or arguments.embeddings:
            require(classifier.task, ImageLevel, "--explain" if arguments.explain else "--embeddings")
        if arguments.draw or arguments.coco:
            require(classifier.task, Detect, "--draw" if arguments.draw else "--coco")
        if arguments.embeddings:
            embedder = classifier.embedder
        if arguments.coco:
            coco = CocoResults(files, classifier.class_names, arguments.coco_ids, classifier.run)
        if arguments.explain:
            from keras_resnet.inference.overlays import explained_predictions

            files, predictions = explained_predictions(classifier, files, arguments.top, arguments.explain)
        else:
            predictions = predict.predictions(classifier, files, arguments.top, coco.add if coco else None)
        if pictures:
            predictions = drawn.with_drawings(predictions, pictures, classifier.class_names, classifier.preprocessing)

    rows = []
    with progress("Predicting", len(files)) as bar:
        for prediction, task in predictions:
            rows.append((prediction, task))
            bar.clear()
            if not task:
                note(f"error: {prediction['file']}: {prediction['error']}")
            elif arguments.json:
                print(json.dumps(prediction), flush=True)
            else:
                picture = prediction.get("explanation") or prediction.get("drawing")
                say(
                    f"{prediction['file']}: {task.in_words(prediction)}"
                    + (" (unlike the training images)" if prediction.get("unfamiliar") else "")
                    + (f" -> {picture}" if picture else "")
                )
            bar.update()
    if arguments.csv:
        predict.write_predictions(arguments.csv, rows)
    if coco:
        coco.write(arguments.coco)
    if embedder:
        embeddings.write_embeddings(arguments.embeddings, embedder, files)
    return int(any("error" in row for row, _ in rows))


def _check_flags(arguments: argparse.Namespace) -> None:
    """All that can be refused before a model is loaded."""
    from keras_resnet.inference import coco_results, embeddings, predict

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
    if arguments.embeddings:
        embeddings.check_embeddings_target(arguments.embeddings)
    if arguments.csv:
        predict.check_csv_target(arguments.csv)
    if arguments.coco:
        coco_results.check_coco_target(arguments.coco)
