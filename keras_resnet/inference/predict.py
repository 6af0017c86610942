"""Answers for image files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_resnet.data.readers.walking import files_under
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.files import PREDICTION_COLUMNS, write_csv

if TYPE_CHECKING:
    from keras_resnet.inference.classifier import Classifier

Answer = dict[str, Any]


def image_files(paths: Sequence[Path]) -> list[Path]:
    files = [file for path in paths for file in (files_under(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"There are no files in {', '.join(map(str, paths))}.")
    return files


def answers(classifier: "Classifier", files: Sequence[Path], top: int) -> Iterator[Answer]:
    for file, row in zip(files, classifier.stream(Path, files), strict=True):
        if isinstance(row, UnreadableImage):
            yield refusal(file, str(row))
        else:
            best = np.argsort(-row, kind="stable")[:top].tolist()
            labels = [classifier.class_names[index] for index in best]
            yield {"file": str(file), "labels": labels, "indices": best, "scores": row[best].tolist()}


def refusal(file: Path, reason: str) -> Answer:
    return {"file": str(file), "labels": [], "indices": [], "scores": [], "error": reason}


def check_csv_target(path: Path) -> None:
    """Only earlier predictions are replaced: the file next to the photos may well be their labels."""
    if (
        path.exists()
        and path.stat().st_size
        and not path.read_bytes().startswith(",".join(PREDICTION_COLUMNS).encode())
    ):
        raise UserError(f"{path} exists and is not a list of predictions. Give --csv another name.")


def write_answers(path: Path, rows: Sequence[Answer]) -> None:
    def cells(row: Answer) -> tuple[Any, ...]:
        best = [row[key][0] if row[key] else None for key in ("labels", "indices", "scores")]
        return row["file"], *best, row.get("error")

    write_csv(path, PREDICTION_COLUMNS, map(cells, rows))
