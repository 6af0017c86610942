"""One picture's boxes, labelled or predicted, and how they follow the picture through a transform."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from keras_resnet.config.preprocessing import Preprocessing

MAX_BOXES = 500
# A marked box is neither a hit nor a miss. A crowd's excuses any number of predictions inside it.
PLAIN, DIFFICULT, CROWD = 0, 1, 2
# A box that a crop leaves less of is marked as difficult.
LEAST_VISIBLE = 0.4

# Left, top, right and bottom, as fractions of a picture or a view.
Region = tuple[float, float, float, float]


@dataclass(frozen=True, eq=False, repr=False)
class Boxes:
    """Where an image's labels are expected, this stands for the classes that it has a box of."""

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

    def __iter__(self) -> Iterator[int]:
        return iter(np.unique(self.classes).tolist())

    def __len__(self) -> int:
        return len(np.unique(self.classes))

    def __repr__(self) -> str:
        """Fingerprints of data hold this, so it can never change."""
        return f"Boxes({self.pixels.round(2).tolist()}, {self.classes.tolist()}, {self.marks.tolist()})"

    def take(self, chosen: Any) -> Self:
        columns = ("corners", "classes", "marks", "scores")
        return replace(self, **{name: getattr(self, name)[chosen] for name in columns})

    def renumbered(self, position: Mapping[int, int]) -> Self:
        return replace(self, classes=np.array([position[label] for label in self.classes.tolist()], int))

    def mirrored(self) -> Self:
        return replace(self, corners=self.corners[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0))

    def into(self, region: Region, size: tuple[int, int]) -> Self:
        """In a view of this size, where the picture lies in `region`. That may reach past the view's edges."""
        start, extent = _start_and_extent(region)
        moved = start + self.corners * extent
        hidden = _areas(moved.clip(0, 1)) < LEAST_VISIBLE * _areas(moved)
        marks = np.where(hidden & (self.marks == PLAIN), DIFFICULT, self.marks)
        return self._clipped(moved, marks, size)

    def out_of(self, region: Region, size: tuple[int, int]) -> Self:
        """The inverse of `into`: from a view back to its picture, which has this size."""
        start, extent = _start_and_extent(region)
        return self._clipped((self.corners - start) / extent, self.marks, size)

    def packed(self, slots: int) -> np.ndarray:
        """A row for each slot: the corners, the class, and 1 for a plain box, -1 for a marked one or 0 for none."""
        rows = np.column_stack([self.corners, self.classes, np.where(self.marks == PLAIN, 1, -1)])
        return np.pad(rows, [(0, slots - len(rows)), (0, 0)]).astype(np.float32)

    def _clipped(self, corners: np.ndarray, marks: np.ndarray, size: tuple[int, int]) -> Self:
        inside = corners.clip(0, 1)
        return replace(self, corners=inside, marks=marks, size=size).take(_areas(inside) > 0)


def placement(size: tuple[int, int], preprocessing: Preprocessing) -> Region:
    """Where a picture of this size lies in the network's input, when it is padded or stretched."""
    wanted, made = np.array(preprocessing.shape[:2]), np.array(preprocessing.resized(*size))
    (top, left), (bottom, right) = (wanted - made) // 2 / wanted, ((wanted - made) // 2 + made) / wanted
    return float(left), float(top), float(right), float(bottom)


def most_boxes(labels: np.ndarray) -> int:
    return max([1, *(len(boxes.classes) for boxes in labels)])


def _start_and_extent(region: Region) -> tuple[np.ndarray, np.ndarray]:
    return np.tile(region[:2], 2), np.tile(np.subtract(region[2:], region[:2]), 2)


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.prod(corners[:, 2:] - corners[:, :2], 1)
