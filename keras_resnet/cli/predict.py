"""Classify image files and folders."""

import argparse
import json
from pathlib import Path

from keras_resnet.cli.options import MODEL_HELP, add_json, add_own_model, add_precision, own_model_options, say
from keras_resnet.console import note, progress
from keras_resnet.errors import UserError
from keras_resnet.runtime.startup import load_backend_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; with --server, the model's name there")
    parser.add_argument("paths", metavar="PATH", nargs="*", type=Path, help="image files, or folders of them")
    parser.add_argument("--top", type=int, default=5, metavar="K", help="classes per image")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write each image's best class here")
    parser.add_argument("--explain", type=Path, metavar="DIR", help="write a Grad-CAM overlay of each image here")
    parser.add_argument("--embeddings", type=Path, metavar="FILE.npz", help="write each image's features here")
    parser.add_argument("--server", metavar="URL", help="ask TF Serving's REST port, such as http://localhost:8501")
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS", help="for each request to the server")
    add_precision(parser)
    add_own_model(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from keras_resnet.inference import embeddings, predict

    model, paths = arguments.model, arguments.paths
    if arguments.server and "/v1/models/" in arguments.server and Path(model).is_file():
        paths = [Path(model), *paths]
    if not paths or arguments.top < 1:
        raise UserError("Give a MODEL and at least one PATH, and a --top of 1 or more.")
    if arguments.server and arguments.precision:
        raise UserError("A server runs the precision of its export. Give --precision to `export`.")
    if arguments.server and (arguments.explain or arguments.embeddings):
        raise UserError("--explain and --embeddings need the model itself. Give its run, without --server.")
    if arguments.explain and arguments.explain.exists() and not arguments.explain.is_dir():
        raise UserError(f"{arguments.explain} is a file. Give --explain a folder.")
    files = predict.image_files(paths)
    if arguments.embeddings:
        embeddings.check_embeddings_target(arguments.embeddings)
    if arguments.csv:
        predict.check_csv_target(arguments.csv)
    if arguments.server:
        from keras_resnet.serving.client import predict_remotely

        predictions = predict_remotely(arguments.server, model, files, arguments.top, arguments.timeout)
    else:
        load_backend_quietly()
        from keras_resnet.inference.load import load

        classifier = load(model, precision=arguments.precision, **own_model_options(arguments))
        embedder = classifier.embedder if arguments.embeddings else None
        if arguments.explain:
            from keras_resnet.inference.overlays import explained_predictions

            files, predictions = explained_predictions(classifier, files, arguments.top, arguments.explain)
        else:
            predictions = predict.predictions(classifier, files, arguments.top)

    rows = []
    with progress("Predicting", len(files)) as bar:
        for prediction, task in predictions:
            rows.append((prediction, task))
            bar.clear()
            if "error" in prediction:
                note(f"error: {prediction['file']}: {prediction['error']}")
            elif arguments.json:
                print(json.dumps(prediction), flush=True)
            else:
                pairs = zip(prediction["labels"], prediction["scores"], strict=True)
                say(
                    f"{prediction['file']}: "
                    + ("; ".join(f"{label} {score:.1%}" for label, score in pairs) or "no label")
                    + (" (unlike the training images)" if prediction.get("unfamiliar") else "")
                    + (f" -> {prediction['explanation']}" if "explanation" in prediction else "")
                )
            bar.update()
    if arguments.csv:
        predict.write_predictions(arguments.csv, rows)
    if arguments.embeddings and embedder:
        embeddings.write_embeddings(arguments.embeddings, embedder, files)
    return int(any("error" in row for row, _ in rows))
