"""What an image is labelled with. Splits, groups, the cache and the loader ask only what `Target` has."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

# In a row of 0 and 1, a label of which nobody could tell whether it applies. It is neither learnt nor scored.
UNSURE = -1
MAX_BOXES, MOST_QUANTILES = 500, 5
# A marked box is neither a hit nor a miss. A crowd's excuses any number of predictions inside it.
PLAIN, DIFFICULT, CROWD = 0, 1, 2
# A box that a crop leaves less of is marked as difficult.
LEAST_VISIBLE = 0.4

# Left, top, right and bottom, as fractions of a picture or a view.
Region = tuple[float, float, float, float]


class Target(ABC):
    """One entry of `Split.labels`. It refers to classes by their position in the data's `class_names`."""

    # Whether the target, once `moved`, is still true of a mirrored picture, and of a part of the picture.
    survives_mirror: ClassVar[bool] = True
    survives_crop: ClassVar[bool] = True
    # Whether it names places in its picture, and so has `objects`.
    has_places: ClassVar[bool] = False
    least_classes: ClassVar[int] = 1
    # What stands for an unsure class in a batch's targets.
    unknown: ClassVar[float] = np.nan
    # As in "the same image under two classes".
    plural: ClassVar[str] = "classes"
    # The classes of which nothing is known.
    unsure: tuple[int, ...] = ()

    @property
    @abstractmethod
    def present(self) -> tuple[int, ...]:
        """The classes that this image teaches, each once."""

    @abstractmethod
    def renumbered(self, position: Mapping[int, int]) -> Self:
        """Under a model's class numbers. Classes that have no position are dropped."""

    @abstractmethod
    def __repr__(self) -> str:
        """All of its content. Runs store digests of this text, so it can never change."""

    def fingerprint(self) -> object:
        """What the fingerprint of the whole data takes the `repr` of."""
        return self

    def manifest(self, class_names: Sequence[str]) -> tuple[object, ...]:
        """The same for the digest of one file."""
        return *(class_names[n] for n in self.present), self

    @property
    def only_class(self) -> int | None:
        """The class of the whole picture, if it has just one."""
        return None

    @classmethod
    def strata(cls, targets: np.ndarray) -> list[int]:
        """A split takes its share of each stratum. That is an image's rarest class, which is most easily missed."""
        present = [each.present for each in targets]
        counts = Counter(itertools.chain.from_iterable(present))
        return [min(own, key=lambda label: (counts[label], label), default=-1) for own in present]

    def agrees_with(self, other: Self) -> bool:
        """Whether both can be true of one picture."""
        return set(self.present) == set(other.present)

    def describe(self, class_names: Sequence[str]) -> str:
        return " ".join(class_names[n] for n in self.present)

    def objects(self) -> Iterable[tuple[Region, int]]:
        """The places that it names, each with its class."""
        return ()

    def moved(self, region: Region, size: tuple[int, int], mirrored: bool = False) -> Self:
        """In a view of this size, where the picture lies in `region`. That may reach past the view's edges."""
        return self

    @classmethod
    def packer(cls, targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """What gives every batch of these targets one shape, after the task has encoded it."""
        return lambda batch: batch


class Labels(tuple[int, ...], Target):
    """The classes that apply to a whole image: one, several or none."""

    least_classes, unknown = 2, UNSURE

    def __new__(cls, present: Iterable[int], unsure: Iterable[int] = ()) -> Self:
        labels = super().__new__(cls, map(int, present))
        if unknown := tuple(map(int, unsure)):
            labels.unsure = unknown
        return labels

    @property
    def present(self) -> tuple[int, ...]:
        return self

    def renumbered(self, position: Mapping[int, int]) -> Self:
        return type(self)(*([position[n] for n in own if n in position] for own in (self, self.unsure)))

    def __repr__(self) -> str:
        return f"PartlyKnown({tuple(self)}, {self.unsure})" if self.unsure else repr(tuple(self))

    def fingerprint(self) -> object:
        return self[0] if len(self) == 1 and not self.unsure else self

    def manifest(self, class_names: Sequence[str]) -> tuple[object, ...]:
        return super().manifest(class_names) if self.unsure else tuple(class_names[n] for n in self)

    @property
    def only_class(self) -> int | None:
        return self[0] if len(self) == 1 else None


@dataclass(frozen=True, repr=False)
class Numbers(Target):
    """Measurements of a whole image. Its classes are the columns that hold them."""

    # A mirror changes an angle, and a crop a count.
    survives_mirror = survives_crop = False
    plural = "values"

    columns: tuple[int, ...]
    values: tuple[float, ...]
    unsure: tuple[int, ...] = ()

    @classmethod
    def of(cls, row: Sequence[float]) -> Self:
        """NaN is unknown."""
        known = {column: float(value) for column, value in enumerate(row) if not math.isnan(value)}
        return cls(tuple(known), tuple(known.values()), tuple(n for n in range(len(row)) if n not in known))

    @property
    def present(self) -> tuple[int, ...]:
        return self.columns

    def renumbered(self, position: Mapping[int, int]) -> Self:
        kept = {position[n]: value for n, value in zip(self.columns, self.values, strict=True) if n in position}
        return type(self)(tuple(kept), tuple(kept.values()), tuple(position[n] for n in self.unsure if n in position))

    def __repr__(self) -> str:
        return f"Numbers({self.columns}, {self.values})"

    @classmethod
    def strata(cls, targets: np.ndarray) -> list[int]:
        """The quantiles of the first value."""
        first = [each.values[0] for each in targets]
        shares = np.linspace(0, 1, min(MOST_QUANTILES, len(first) // 10) + 1)[1:-1]
        return np.digitize(first, np.quantile(first, shares)).tolist()

    def agrees_with(self, other: Self) -> bool:
        return self == other

    def describe(self, class_names: Sequence[str]) -> str:
        return ", ".join(f"{class_names[n]} {value:g}" for n, value in zip(self.columns, self.values, strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Boxes(Target):
    """One picture's boxes, labelled or predicted."""

    has_places = True

    # Left, top, right and bottom, as fractions of the upright picture, so that resizing moves nothing.
    corners: np.ndarray
    classes: np.ndarray
    marks: np.ndarray
    # Of predictions, which come best first. Labelled boxes have ones.
    scores: np.ndarray
    # The picture's height and width in pixels.
    size: tuple[int, int]

    @classmethod
    def from_pixels(cls, pixels: Any, classes: Any, size: Any, *, marks: Any = PLAIN, scores: Any = 1) -> Self:
        (height, width), classes = map(int, size), np.asarray(classes, int)
        corners = np.reshape(pixels, (-1, 4)) / np.array([width, height, width, height], float)
        each = np.ones(len(classes), int)
        return cls(corners, classes, each * marks, each * np.asarray(scores, float), (height, width))

    @property
    def pixels(self) -> np.ndarray:
        return self.corners * np.tile(self.size[::-1], 2)

    @property
    def present(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.classes.tolist())))

    def __repr__(self) -> str:
        return f"Boxes({self.pixels.round(2).tolist()}, {self.classes.tolist()}, {self.marks.tolist()})"

    def take(self, chosen: Any) -> Self:
        columns = ("corners", "classes", "marks", "scores")
        return replace(self, **{name: getattr(self, name)[chosen] for name in columns})

    def renumbered(self, position: Mapping[int, int]) -> Self:
        kept = self.take(np.isin(self.classes, list(position)))
        return replace(kept, classes=np.array([position[label] for label in kept.classes.tolist()], int))

    def objects(self) -> Iterable[tuple[Region, int]]:
        return zip(self.corners.tolist(), self.classes.tolist(), strict=True)

    def moved(self, region: Region, size: tuple[int, int], mirrored: bool = False) -> Self:
        start, extent = _start_and_extent(region)
        corners = start + self.corners * extent
        if mirrored:
            corners = corners[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0)
        hidden = _areas(corners.clip(0, 1)) < LEAST_VISIBLE * _areas(corners)
        return self._clipped(corners, np.where(hidden & (self.marks == PLAIN), DIFFICULT, self.marks), size)

    def out_of(self, region: Region, size: tuple[int, int]) -> Self:
        """The inverse of `moved`: from a view back to its picture, which has this size."""
        start, extent = _start_and_extent(region)
        return self._clipped((self.corners - start) / extent, self.marks, size)

    @classmethod
    def packer(cls, targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        slots = max([1, *(len(boxes.classes) for boxes in targets)])
        return lambda batch: np.stack([boxes.packed(slots) for boxes in batch])

    def packed(self, slots: int) -> np.ndarray:
        """A row for each slot: the corners, the class, and 1 for a plain box, -1 for a marked one or 0 for none."""
        rows = np.column_stack([self.corners, self.classes, np.where(self.marks == PLAIN, 1, -1)])
        return np.pad(rows, [(0, slots - len(rows)), (0, 0)]).astype(np.float32)

    def _clipped(self, corners: np.ndarray, marks: np.ndarray, size: tuple[int, int]) -> Self:
        inside = corners.clip(0, 1)
        return replace(self, corners=inside, marks=marks, size=size).take(_areas(inside) > 0)


def _start_and_extent(region: Region) -> tuple[np.ndarray, np.ndarray]:
    return np.tile(region[:2], 2), np.tile(np.subtract(region[2:], region[:2]), 2)


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.prod(corners[:, 2:] - corners[:, :2], 1)


def as_targets(rows: Iterable[Target | int | Iterable[int]]) -> np.ndarray:
    """An array of targets. A class number, or several, stands for `Labels`."""
    typed = (row if isinstance(row, Target) else Labels(row if isinstance(row, Iterable) else [row]) for row in rows)
    return np.fromiter(typed, object)


def renumbered(targets: np.ndarray, position: Mapping[int, int]) -> np.ndarray:
    return np.fromiter((each.renumbered(position) for each in targets), object)


def only(targets: np.ndarray, classes: Collection[int]) -> np.ndarray:
    return renumbered(targets, {label: label for label in classes})


def classes_in(targets: np.ndarray) -> set[int]:
    return {label for each in targets for label in each.present}


def unsure_classes_in(targets: np.ndarray) -> set[int]:
    return {label for each in targets for label in each.unsure}


def class_counts(targets: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(np.array([label for each in targets for label in each.present], int), minlength=classes)


def images_by_class(targets: np.ndarray) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for index, each in enumerate(targets):
        for label in each.present:
            found.setdefault(label, []).append(index)
    return dict(sorted(found.items()))


def multi_hot(targets: np.ndarray, classes: int) -> np.ndarray:
    """1 where a label applies, 0 where it doesn't, or `UNSURE`."""
    rows = np.zeros((len(targets), classes), np.float32)
    for value, listed in (UNSURE, [each.unsure for each in targets]), (1, [each.present for each in targets]):
        images = np.repeat(np.arange(len(listed)), list(map(len, listed)))
        rows[images, np.fromiter(itertools.chain.from_iterable(listed), int)] = value
    return rows


def balancing_weights(rows: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """For each `multi_hot` row, a weight that gives each class the same total: the mean of its classes', or else 1.

    `counts` has each class's images, if there are more than these.
    """
    rows = np.maximum(rows, 0)
    counts = rows.sum(0) if counts is None else counts
    per_class = counts.sum() / (max(1, np.count_nonzero(counts)) * np.maximum(counts, 1))
    mass = rows.sum(1)
    return np.where(mass > 0, rows @ per_class / np.maximum(mass, 1e-9), 1).astype(np.float32)
