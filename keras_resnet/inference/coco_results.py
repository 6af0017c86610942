"""A detector's answers as a COCO results file."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from keras_resnet.console import note
from keras_resnet.data.boxes import Boxes
from keras_resnet.data.class_names import as_text, match_name
from keras_resnet.data.readers.boxes.coco import coco_ids
from keras_resnet.data.readers.walking import is_image
from keras_resnet.errors import UserError
from keras_resnet.files import write_text
from keras_resnet.runs import Run

# What a file of ours begins with, with detections and without.
BEGINNINGS = (b'[{"image_id": ', b"[]")


def check_coco_target(path: Path) -> None:
    """Only earlier results are replaced: a JSON file next to the photos may well be their annotations."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give --coco a file name, such as results.json.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.read(len(BEGINNINGS[0])).startswith(BEGINNINGS):
                raise UserError(f"{path} exists and is not a list of COCO results. Give --coco another name.")


class CocoResults:
    """The ids are those of `annotations`, which must list every photo and class.

    Without those, they come from the run's data as far as that serves. Failing that, they count from 1.
    """

    def __init__(
        self, files: Sequence[Path], class_names: Sequence[str], annotations: Path | None, run: Run | None
    ) -> None:
        self.rows: dict[Path, list[dict[str, Any]]] = {}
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

    def add(self, file: Path, boxes: Boxes) -> None:
        if self.images and file not in self.images:
            note(f"{file} has no id, and is left out of the COCO results.")
            return
        # A number of our own means nothing without the file.
        image_id, name = (self.images[file], {}) if self.images else (self.numbers[file], {"file_name": str(file)})
        pixels = boxes.pixels
        pixels[:, 2:] -= pixels[:, :2]
        self.rows[file.resolve()] = [
            {"image_id": image_id, "category_id": self.categories[label], "bbox": box, "score": score, **name}
            for box, label, score in zip(pixels.round(2).tolist(), boxes.classes, boxes.scores.tolist(), strict=True)
        ]

    def write(self, path: Path) -> None:
        write_text(path, json.dumps([row for rows in self.rows.values() for row in rows]))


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
