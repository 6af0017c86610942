"""Notes and progress bars, always on standard error."""

import io
import sys
from typing import Any

from tqdm import tqdm


def printable(text: str) -> str:
    """Spell out control characters, so that a file or class name can't drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def note(message: str) -> None:
    tqdm.write(f"{printable(message)}\n", file=sys.stderr, end="")


class _LogLines(io.StringIO):
    def write(self, text: str) -> int:
        return sys.stderr.write(f"{text.strip()}\n") if text.strip() else 0


def progress(label: str, total: int, unit: str = "image", initial: int = 0) -> "tqdm[Any]":
    """A bar with the time left. In a log file it is a line every 20 seconds."""
    file, interval = (sys.stderr, 0.2) if sys.stderr.isatty() else (_LogLines(), 20)
    pace: dict[str, Any] = {"delay": interval, "mininterval": interval, "maxinterval": 60, "miniters": 1}
    return tqdm(desc=label, total=total, initial=initial, unit=unit, leave=False, file=file, **pace)
