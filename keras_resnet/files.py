"""Writes that are whole or absent, and locks that end with their process."""

import csv
import io
import os
import re
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from keras_resnet.errors import Busy, UserError

LOCK = ".lock"
# No one else names a file like this, so whatever does is ours to remove.
PARTIAL = ".keras-resnet-partial-"
REPLACE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2) if sys.platform == "win32" else ()
PREDICTION_COLUMNS = ("file", "label", "index", "score", "error", "unfamiliar")
# How a file from `predict --csv` begins. Only such a file is replaced, and it is never read as labels.
PREDICTION_HEADERS = (b"file,label,index,score,error", b"file,target,value,low,high,error")


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is fully on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        flush(scratch)
        _replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while another process is reading the target, which is soon over."""
    for pause in REPLACE_PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def remove_own(folder: Path, *patterns: str) -> None:
    """Remove the files whose whole names match, and then the folder if that leaves it empty."""
    pattern = re.compile("|".join([*patterns, f"{re.escape(PARTIAL)}.*"]))
    own = [path for path in folder.glob("*") if path.is_file() and pattern.fullmatch(path.name)]
    for path in own:
        path.unlink()
    if own:
        with suppress(OSError):
            folder.rmdir()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([header, *(map(_as_text, row) for row in rows)])
    write_text(path, text.getvalue())


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


@contextmanager
def locked(folder: Path, wait_seconds: float = 0, name: str = LOCK) -> Iterator[None]:
    """Hold the folder's lock. A negative `wait_seconds` waits without limit."""
    folder.mkdir(parents=True, exist_ok=True)
    # The file can go at any moment: on Windows, releasing a lock removes it.
    with suppress(FileNotFoundError):
        if (folder / name).is_dir() or (folder / name).stat().st_size:
            raise UserError(f"{folder / name} is not a lock of keras-resnet's. Choose another folder.")
    lock = FileLock(folder / name)
    try:
        lock.acquire(timeout=wait_seconds)
    except Timeout:
        raise Busy(f"Another job is writing to {folder}. Wait for it to end, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
