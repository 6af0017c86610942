"""Run and search folders on disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_resnet.config.record import differences
from keras_resnet.config.stored import RunRecord
from keras_resnet.errors import UserError
from keras_resnet.files import LOCK, PARTIAL, locked

RUN_FILE = "run.json"
SEARCH_FILE = "search.json"
MODEL_FILE = "model.keras"
SPLIT_FILE = "split.json"
WINNER = "best"
CACHE = ".cache"


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """A run folder. It serves wherever a path does."""

    folder: Path
    record: RunRecord

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """A finished run, or the winner of a finished search."""
        folder = Path(path)
        if (folder / SEARCH_FILE).is_file():
            if not (folder / WINNER / MODEL_FILE).is_file():
                raise UserError(f"The search in {folder} has no winner yet. Run the same tune command to finish it.")
            folder /= WINNER
        record = RunRecord.read(folder / RUN_FILE)
        if record.status == "failed":
            raise UserError(f"The run in {folder} failed, and has no model. {record.failure}")
        if record.status != "finished":
            raise UserError(f"The run in {folder} has not finished. Run the same train command to finish it.")
        return cls(folder, record)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.record.metrics

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.record.class_names

    def load_model(self) -> Any:
        import keras

        try:
            return keras.saving.load_model(self.folder / MODEL_FILE, compile=False)
        except (ValueError, OSError) as error:
            raise UserError(f"{self.folder / MODEL_FILE} is missing or damaged: {error}") from None

    def __fspath__(self) -> str:
        return str(self.folder)


def is_run(path: str | os.PathLike[str]) -> bool:
    return any((Path(path) / name).is_file() for name in (RUN_FILE, SEARCH_FILE))


@contextmanager
def claimed(folder: Path, marker: str, wait_seconds: float = 0) -> Iterator[None]:
    """Lock a folder that is new, empty, or marked as the same kind of job."""
    if folder.exists() and not (folder / marker).is_file():
        ours = (LOCK, CACHE, PARTIAL, ".DS_Store")
        if not folder.is_dir() or any(not entry.name.startswith(ours) for entry in folder.iterdir()):
            raise UserError(f"{folder} already holds other files. Give --out a new or empty folder.")
    fresh = not folder.exists()
    with locked(folder, wait_seconds):
        for leftover in folder.glob(f"{PARTIAL}*"):
            leftover.unlink()
        try:
            yield
        finally:
            if fresh and [entry.name for entry in folder.iterdir()] == [LOCK]:
                (folder / LOCK).unlink()
                folder.rmdir()


def refuse_changes(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := differences(before, now):
        raise UserError(
            f"{folder} holds a job with other data or settings: {'; '.join(changes[:5])}. "
            "Give --out a new folder, or repeat the first command to resume."
        )
