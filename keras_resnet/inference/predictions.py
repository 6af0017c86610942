"""Predictions for image files, and the files that `predict` writes of them. The client uses this without Keras."""

import json
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_resnet.console import note, tracked
from keras_resnet.data.dataset import as_text, match_name
from keras_resnet.data.readers.coco import coco_ids
from keras_resnet.data.readers.paths import files_under, is_image
from keras_resnet.data.targets import Boxes
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.files import PREDICTION_COLUMNS, PREDICTION_HEADERS, replacing, write_csv, write_text
from keras_resnet.inference.runtimes import FEATURES, OK
from keras_resnet.runs import Run
from keras_resnet.tasks import Classify, Detect
from keras_resnet.tasks.base import UNFAMILIAR, Prediction, Task

# An image's outputs, by name.
Row = dict[str, Any]
NOT_FINITE = "the model's scores for it are NaN or infinite"
# The comment of an archive of embeddings, and how a file of COCO results begins, with detections and without.
EMBEDDINGS_MARK, COCO_BEGINNINGS = b"keras-resnet embeddings", (b'[{"image_id": ', b"[]")


class Result(NamedTuple):
    # The image's line of `predict --json`. That of a file that failed has an "error", and no task.
    line: Prediction
    task: type[Task] | None = None
    # All of a local detector's boxes, of which the line has only the confident ones.
    boxes: Boxes | None = None
    # A server's reply has none.
    class_names: Sequence[str] = ()

    @classmethod
    def failed(cls, file: Path, reason: object) -> "Result":
        return cls({"file": str(file), "error": str(reason)})

    @classmethod
    def of(cls, task: type[Task], file: Path | str | None, prediction: Prediction, row: Row) -> "Result":
        """An image in memory has no `file`. "unfamiliar" is None where nothing is known of the training images."""
        line = {"file": file and str(file), **prediction}
        if issubclass(task, Classify):
            line[UNFAMILIAR] = bool(row[UNFAMILIAR]) if UNFAMILIAR in row else None
        return cls(line, task)


def result_of(task: Task, file: Any, row: Row | UnreadableImage, top: int) -> Result:
    """From what `Predictor.stream` gave for a file."""
    if isinstance(row, UnreadableImage) or not row[OK]:
        return Result.failed(file, row if isinstance(row, UnreadableImage) else NOT_FINITE)
    result = Result.of(type(task), file, task.prediction(row[task.output], top), row)
    return result._replace(boxes=row.get(Detect.output), class_names=task.class_names)


def image_files(paths: Sequence[Path]) -> list[Path]:
    files = [file for path in paths for file in (files_under(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"There are no files in {', '.join(map(str, paths))}.")
    return files


def check_targets(csv: Path | None, embeddings: Path | None, coco: Path | None) -> None:
    """Only what an earlier call wrote is replaced: a file next to the photos may well hold their labels."""
    if embeddings and embeddings.suffix.lower() != ".npz":
        raise UserError(f"--embeddings writes a NumPy archive. Give a name that ends in .npz, not {embeddings}.")
    for path, flag, what, is_ours in (
        (csv, "--csv", "a list of predictions", lambda content: content.startswith(PREDICTION_HEADERS)),
        # A zip file ends in its comment.
        (embeddings, "--embeddings", "a file of embeddings", lambda content: content.endswith(EMBEDDINGS_MARK)),
        (coco, "--coco", "a list of COCO results", lambda content: content.startswith(COCO_BEGINNINGS)),
    ):
        if path and path.exists() and (path.is_dir() or (path.stat().st_size and not is_ours(_start_and_end(path)))):
            raise UserError(f"{path} exists and is not {what}. Give {flag} another name.")


def _start_and_end(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(200)
        file.seek(max(0, path.stat().st_size - 200))
        return start + file.read()


def write_predictions(path: Path, results: Sequence[Result]) -> None:
    columns = next((each.task.csv_columns for each in results if each.task), PREDICTION_COLUMNS)
    rows = (
        line | cells for line, task, _, names in results for cells in (task.csv_rows(line, names) if task else [{}])
    )
    write_csv(path, columns, (map(row.get, columns) for row in rows))


def write_embeddings(path: Path, files: Sequence[Path], rows: Iterable[Row | UnreadableImage]) -> None:
    """Row i of "embeddings" belongs to name i of "files". Files without finite features are in neither."""
    found = zip(files, tracked("Computing embeddings", rows, len(files)), strict=True)
    usable = [(str(file), row[FEATURES]) for file, row in found if not isinstance(row, UnreadableImage) and row[OK]]
    if not usable:
        raise UserError(f"No image could be read, so {path} is not written.")
    names, embeddings = map(np.array, zip(*usable, strict=True))
    with replacing(path) as scratch:
        with scratch.open("wb") as file:
            np.savez(file, embeddings=embeddings, files=names)
        with zipfile.ZipFile(scratch, "a") as archive:
            archive.comment = EMBEDDINGS_MARK
    note(f"Wrote {len(embeddings)} embeddings of {embeddings.shape[1]} numbers to {path}")


class CocoResults:
    """The ids are those of `annotations`, which must list every photo and class.

    Without those, they come from the run's data as far as that serves. Failing that, they count from 1.
    """

    def __init__(
        self, files: Sequence[Path], class_names: Sequence[str], annotations: Path | None, run: Run | None
    ) -> None:
        self.numbers = {file: number for number, file in enumerate(dict.fromkeys(files), 1)}
        self.images: dict[Path, Any] = {}
        self.categories: list[Any] = list(range(1, len(class_names) + 1))
        if annotations:
            if not annotations.exists():
                raise UserError(f"There is no {annotations}. Give --coco-ids a COCO annotation file.")
            images, categories = coco_ids(annotations)
            self.categories = _category_ids(class_names, categories, annotations)
            self.images = _image_ids(files, images, annotations)
            return
        source, known = Path(run.record.data.source) if run else None, "Image and category ids count"
        with suppress(UserError, OSError):
            if source:
                images, categories = coco_ids(source)
                self.categories, known = _category_ids(class_names, categories, source), "Image ids count"
                self.images = _image_ids(files, images, source)
        note(
            f"The COCO ids are those of {source}."
            if self.images
            else f"{known} from 1. To score the results against annotations, give those to --coco-ids."
        )

    def write(self, path: Path, results: Iterable[Result]) -> None:
        found = {Path(each.line["file"]): each.boxes for each in results if each.boxes is not None}
        # A file that was given twice counts once.
        rows = {file.resolve(): self._rows(file, boxes) for file, boxes in found.items()}
        write_text(path, json.dumps([row for own in rows.values() for row in own]))

    def _rows(self, file: Path, boxes: Boxes) -> list[dict[str, Any]]:
        if self.images and file not in self.images:
            note(f"{file} has no id, and is left out of the COCO results.")
            return []
        # A number of our own means nothing without the file.
        image_id, name = (self.images[file], {}) if self.images else (self.numbers[file], {"file_name": str(file)})
        pixels = boxes.pixels
        pixels[:, 2:] -= pixels[:, :2]
        return [
            {"image_id": image_id, "category_id": self.categories[label], "bbox": box, "score": score, **name}
            for box, label, score in zip(pixels.round(2).tolist(), boxes.classes, boxes.scores.tolist(), strict=True)
        ]


def _category_ids(class_names: Sequence[str], categories: dict[str, Any], source: Path) -> list[Any]:
    found = []
    for name in class_names:
        if (known := match_name(name, list(categories))) is None:
            raise UserError(f"{source} has no category {name!r}, which the model predicts. Add it there.")
        found.append(categories[known])
    return found


def _image_ids(files: Sequence[Path], images: dict[str, Any], source: Path) -> dict[Path, Any]:
    """By the longest end of each path that is listed."""
    found: dict[Path, Any] = {}
    owners: dict[Any, Path] = {}
    for file in files:
        parts = [as_text(part) for part in file.absolute().parts]
        ends = [as_text(file.absolute().as_posix()), *("/".join(parts[start:]) for start in range(1, len(parts)))]
        if name := next((end for end in ends if end in images), None):
            found[file] = images[name]
            if (other := owners.setdefault(images[name], file)).resolve() != file.resolve():
                raise UserError(f"{other} and {file} have one id in {source}. Predict one split at a time.")
        elif is_image(file):
            raise UserError(f"{source} doesn't list {file}. Give --coco-ids the annotations of these photos.")
    return found
