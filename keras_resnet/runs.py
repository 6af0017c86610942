"""Run and search folders on disk."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_resnet.config.record import differences
from keras_resnet.config.stored import RunRecord
from keras_resnet.errors import UserError
from keras_resnet.files import LOCK, PARTIAL, locked, remove_own

RUN_FILE = "run.json"
SEARCH_FILE = "search.json"
STUDY_FILE = "study.json"
MODEL_FILE = "model.keras"
CURVES_FILE = "curves.png"
SPLIT_FILE = "split.json"
REVIEW_FILE = "review.html"
WINNER = "best"
MANIFEST_FILE = "files.json"
TRAINING_IMAGES_FILE = "training_images.npz"
# The validation images, where the head was fitted on them too.
HEAD_IMAGES_FILE = "head_images.npz"
CACHE = ".keras-resnet-cache"
# The standard mark of a cache folder, which backup tools skip.
CACHE_TAG = "CACHEDIR.TAG"
CACHE_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Written by keras-resnet.\n"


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

    @classmethod
    def begun(cls, folder: Path) -> "Run | None":
        """The run in a folder, finished or not. In a search or study, any of its runs: they share their data."""
        for pattern in SPLIT_FILE, f"trials/*/{SPLIT_FILE}", f"*/{SPLIT_FILE}":
            for path in sorted(folder.glob(pattern)):
                if path.with_name(RUN_FILE).is_file():
                    return cls(path.parent, RunRecord.read(path.with_name(RUN_FILE)))
            if not any((folder / name).is_file() for name in (SEARCH_FILE, STUDY_FILE)):
                break
        return None

    @property
    def split(self) -> dict[str, list[str]]:
        """The names of the training and validation images."""
        return json.loads((self.folder / SPLIT_FILE).read_bytes())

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

    def __repr__(self) -> str:
        ranking = self.metrics.get("metric", "")
        shown = (key for key in self.metrics if key.startswith(("val_", "test_")) and key.endswith(ranking))
        scores = (f", {key}={self.metrics[key]:.4f}" for key in shown)
        return f"Run({str(self.folder)!r}{''.join(scores)})"


def is_run(path: str | os.PathLike[str]) -> bool:
    return any((Path(path) / name).is_file() for name in (RUN_FILE, SEARCH_FILE))


@contextmanager
def claimed(folder: Path, marker: str, wait_seconds: float = 0) -> Iterator[None]:
    """Lock a folder that is new, empty, or marked as the same kind of job."""
    if folder.exists() and not (folder / marker).is_file():
        harmless = (LOCK, CACHE, PARTIAL, ".cache", ".partial-", ".DS_Store")
        if not folder.is_dir() or any(not entry.name.startswith(harmless) for entry in folder.iterdir()):
            raise UserError(f"{folder} already holds other files. Give --out a new or empty folder.")
    fresh = not folder.exists()
    try:
        with locked(folder, wait_seconds):
            for leftover in folder.glob(f"{PARTIAL}*"):
                leftover.unlink()
            try:
                yield
            finally:
                if fresh and [entry.name for entry in folder.iterdir()] == [LOCK]:
                    # Windows can't remove an open file. There, releasing the lock does.
                    with suppress(PermissionError):
                        (folder / LOCK).unlink()
    finally:
        if fresh:
            # Only an empty folder goes.
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A cache beside the results, not in /tmp: that is often memory, and a killed job's cache is found again here."""
    cache, tag = folder / CACHE, folder / CACHE / CACHE_TAG
    cache.mkdir(parents=True, exist_ok=True)
    if any(cache.iterdir()) and not (tag.is_file() and CACHE_TAG_TEXT.startswith(tag.read_text(errors="replace"))):
        raise UserError(f"{cache} was not written by keras-resnet. Move it, or give --out another folder.")
    try:
        tag.write_text(CACHE_TAG_TEXT)
        if (folder / RUN_FILE).is_file() or (folder / SEARCH_FILE).is_file():
            # Where a killed job of format version 1 left its cache.
            remove_own(folder / ".cache", r"(train|val|test)\.(pixels|maps)", r"space\.pickle")
        yield cache
    finally:
        shutil.rmtree(cache, ignore_errors=True)


def refuse_changes(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    refuse(folder, differences(before, now))


def refuse(folder: Path, changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"{folder} holds a job with other data or settings: {'; '.join(changes[:5])}. "
            "Give --out a new folder, or repeat the first command to resume."
        )
