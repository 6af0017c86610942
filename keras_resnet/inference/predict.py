"""Answers for image files."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_resnet.data.decoding import decode
from keras_resnet.data.photos import files_under
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.files import write_text

if TYPE_CHECKING:
    from keras_resnet.inference.classifier import Classifier

Answer = dict[str, Any]
CSV_COLUMNS = ("file", "label", "index", "score", "error")


def image_files(paths: Sequence[Path]) -> list[Path]:
    files = [file for path in paths for file in (files_under(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"There are no files in {', '.join(map(str, paths))}.")
    return files


def answers(classifier: "Classifier", files: Sequence[Path], top: int) -> Iterator[Answer]:
    for file, row in zip(files, classifier.stream(decode, files), strict=True):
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
    if path.exists() and path.stat().st_size and not path.read_bytes().startswith(",".join(CSV_COLUMNS).encode()):
        raise UserError(f"{path} exists and is not a list of predictions. Give --csv another name.")


def write_csv(path: Path, rows: Sequence[Answer]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(CSV_COLUMNS)
    for row in rows:
        best = [row[key][0] if row[key] else "" for key in ("labels", "indices", "scores")]
        writer.writerow(map(_as_text, (row["file"], *best, row.get("error", ""))))
    write_text(path, text.getvalue())


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
