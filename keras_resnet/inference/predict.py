"""Predictions for image files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_resnet.data.readers.walking import files_under
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.files import PREDICTION_COLUMNS, write_csv
from keras_resnet.tasks import Classify
from keras_resnet.tasks.base import UNFAMILIAR, Prediction, Task

if TYPE_CHECKING:
    from keras_resnet.inference.classifier import Classifier

# A line of `predict --json`, with the task that made it. A file that failed has an "error", and no task.
Result = tuple[Prediction, type[Task] | None]
NOT_FINITE = "the model's scores for it are NaN or infinite"


def is_finite(output: Any) -> bool:
    """Of one image's output. An exported detector's is `Boxes` already, unless it failed."""
    return not isinstance(output, np.ndarray | float) or bool(np.isfinite(output).all())


def image_files(paths: Sequence[Path]) -> list[Path]:
    files = [file for path in paths for file in (files_under(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"There are no files in {', '.join(map(str, paths))}.")
    return files


def predictions(
    classifier: "Classifier", files: Sequence[Path], top: int, keep: Callable[[Path, Any], None] | None = None
) -> Iterator[Result]:
    """`keep` is given each file's whole output, of which a prediction has only the best."""
    for file, row in zip(files, classifier.stream(Path, files, flagged=True), strict=True):
        if isinstance(row, UnreadableImage):
            yield failed_prediction(file, str(row))
        else:
            if keep:
                keep(file, row)
            yield answer(file, classifier.task, row, top)


def answer(file: Path | str | None, task: Task, row: np.ndarray, top: int) -> Result:
    """From a row of a flagged stream. An image in memory has no `file`."""
    flagged = isinstance(task, Classify) and len(row) > len(task.class_names)
    return result(
        file, type(task), task.prediction(row[:-1] if flagged else row, top), bool(row[-1]) if flagged else None
    )


def result(file: Path | str | None, task: type[Task], prediction: Prediction, unfamiliar: bool | None) -> Result:
    """`unfamiliar` is None for a model that knows nothing of its training images."""
    return {
        "file": file and str(file),
        **prediction,
        **({UNFAMILIAR: unfamiliar} if issubclass(task, Classify) else {}),
    }, task


def failed_prediction(file: Path, reason: str) -> Result:
    return {"file": str(file), "error": reason}, None


def check_csv_target(path: Path) -> None:
    """Only earlier predictions are replaced: the file next to the photos may well be their labels."""
    if (
        path.exists()
        and path.stat().st_size
        and not path.read_bytes().startswith(",".join(PREDICTION_COLUMNS[:5]).encode())
    ):
        raise UserError(f"{path} exists and is not a list of predictions. Give --csv another name.")


def write_predictions(path: Path, results: Sequence[Result]) -> None:
    columns = next((task.csv_columns for _, task in results if task), PREDICTION_COLUMNS)
    rows = (row | cells for row, task in results for cells in (task.csv_rows(row) if task else [{}]))
    write_csv(path, columns, (map(row.get, columns) for row in rows))
