"""Work on several threads, in order, with bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from keras_resnet.errors import UnreadableImage
from keras_resnet.runtime.processes import CORES

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = min(CORES, 16)


def each_image(read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result | UnreadableImage]:
    """Apply `read` to each item. A bad file gives its error in its place."""

    def attempt(item: Item) -> Result | UnreadableImage:
        try:
            return read(item)
        except UnreadableImage as error:
            return error

    return ahead(attempt, items)


def ahead(make: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, with the next few results made on other threads."""
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = (pool.submit(make, item) for item in items)
        waiting = deque(itertools.islice(jobs, 2 * THREADS))
        while waiting:
            yield waiting.popleft().result()
            waiting.extend(itertools.islice(jobs, 1))


def in_chunks(function: Callable[..., np.ndarray], rows: np.ndarray, size: int = 128) -> np.ndarray:
    """Like `function(rows)`, for one that treats each row by itself."""
    return np.concatenate(list(ahead(function, np.array_split(rows, len(rows) // size + 1))))


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
