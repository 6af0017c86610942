"""Notes and progress bars, always on standard error."""

import io
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

BAR_SECONDS, LOG_SECONDS = 0.2, 20
# A step that is usually quick shows nothing for this long.
PATIENCE_SECONDS = 1


def printable(text: str) -> str:
    """Spell out control characters, so that a file or class name can't drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def note(message: str) -> None:
    tqdm.write(f"{printable(message)}\n", file=sys.stderr, end="")


class _LogLines(io.StringIO):
    def write(self, text: str) -> int:
        return sys.stderr.write(f"{text.strip()}\n") if text.strip() else 0


def _bar(label: str, delay: float = 0, **options: Any) -> "tqdm[Any]":
    # A notebook is no terminal, but it too redraws a line after a carriage return.
    redraws = sys.stderr.isatty() or type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
    file, interval = (sys.stderr, BAR_SECONDS) if redraws else (_LogLines(), LOG_SECONDS)
    pace: dict[str, Any] = {"delay": max(delay, interval), "mininterval": interval, "maxinterval": 60, "miniters": 1}
    # Elsewhere the cursor can't move up, so an inner bar takes the outer one's line.
    position = None if sys.stderr.isatty() else 0
    return tqdm(position=position, desc=label, leave=False, file=file, **pace, **options)


def progress(label: str, total: int, unit: str = "image", initial: int = 0) -> "tqdm[Any]":
    """A bar with the time left. In a log file it is a line every 20 seconds."""
    return _bar(label, total=total, unit=unit, initial=initial)


def tracked(label: str, items: Iterable[Item], total: int | None, unit: str = "image") -> Iterator[Item]:
    """The items, with a bar if they take over a second."""
    with _bar(label, PATIENCE_SECONDS, total=total, unit=unit) as bar:
        for item in items:
            yield item
            bar.update()


@contextmanager
def working(label: str) -> Iterator[None]:
    """The time so far, for a step that has nothing to count."""
    done = threading.Event()
    with _bar(label, PATIENCE_SECONDS, bar_format="{desc}: {elapsed}") as bar:

        def tick() -> None:
            while not done.wait(BAR_SECONDS):
                bar.update()

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield
        finally:
            done.set()
            clock.join()
