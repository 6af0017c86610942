"""Each image's labels: an array of tuples of class numbers, or of `Boxes`, which also read as such."""

import itertools
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from keras_resnet.data.boxes import Boxes

# In targets, a label of which nobody could tell whether it applies. It is neither learnt nor scored.
UNSURE = -1


class PartlyKnown(tuple[int, ...]):
    """The classes that apply to an image, where nobody could tell whether those in `unsure` do."""

    unsure: tuple[int, ...]

    def __new__(cls, present: Iterable[int], unsure: Iterable[int] = ()) -> "PartlyKnown":
        row = super().__new__(cls, map(int, present))
        row.unsure = tuple(map(int, unsure))
        return row

    def __repr__(self) -> str:
        return f"PartlyKnown({tuple(self)}, {self.unsure})"


def unsure_of(row: Iterable[int]) -> tuple[int, ...]:
    return row.unsure if isinstance(row, PartlyKnown) else ()


def as_labels(rows: Iterable[int | Iterable[int]]) -> np.ndarray:
    """From one class number for each image, or several, or its boxes."""
    listed = (row if isinstance(row, Iterable) else [row] for row in rows)
    kept = (row if isinstance(row, Boxes) or unsure_of(row) else tuple(map(int, row)) for row in listed)
    return np.fromiter(kept, object)


def renumbered(labels: np.ndarray, position: Mapping[int, int]) -> np.ndarray:
    """`position` need not hold a class that is only ever unsure."""
    return as_labels(
        row.renumbered(position)
        if isinstance(row, Boxes)
        else PartlyKnown([position[n] for n in row], [position[n] for n in unsure_of(row) if n in position])
        for row in labels
    )


def only(labels: np.ndarray, classes: Collection[int]) -> np.ndarray:
    """Without the labels and boxes of other classes."""
    return as_labels(
        row.take(np.isin(row.classes, list(classes)))
        if isinstance(row, Boxes)
        else PartlyKnown([n for n in row if n in classes], [n for n in unsure_of(row) if n in classes])
        for row in labels
    )


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(_flat(labels), minlength=classes)


def classes_in(labels: np.ndarray) -> set[int]:
    return set(itertools.chain.from_iterable(labels))


def unsure_classes_in(labels: np.ndarray) -> set[int]:
    return {label for row in labels for label in unsure_of(row)}


def images_by_class(labels: np.ndarray) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for index, row in enumerate(labels):
        for label in row:
            found.setdefault(label, []).append(index)
    return dict(sorted(found.items()))


def multi_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    """1 where a label applies, 0 where it doesn't, or `UNSURE`."""
    rows = np.zeros((len(labels), classes), np.float32)
    for value, listed in (UNSURE, np.fromiter(map(unsure_of, labels), object)), (1, labels):
        rows[np.repeat(np.arange(len(listed)), [len(row) for row in listed]), _flat(listed)] = value
    return rows


def balancing_weights(targets: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """For each image, a weight that gives each class the same total: the mean of its classes', or 1 if it has none.

    `counts` has each class's images, if there are more than these.
    """
    targets = np.maximum(targets, 0)
    counts = targets.sum(0) if counts is None else counts
    per_class = counts.sum() / (max(1, np.count_nonzero(counts)) * np.maximum(counts, 1))
    mass = targets.sum(1)
    return np.where(mass > 0, targets @ per_class / np.maximum(mass, 1e-9), 1).astype(np.float32)


def _flat(labels: np.ndarray) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(labels), np.int64)
