"""A reader's evidence: the labels that it recognised, and the images and files that those explain."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from keras_resnet.data.readers.walking import name_under
from keras_resnet.data.targets import PLAIN, Target

MISSING = "its image is missing"


class Evidence(IntEnum):
    """Where labels were found. Those that someone wrote into files count before those that paths suggest."""

    FILE_NAMES = 0
    FOLDERS = 1
    UNSUPPORTED = 2
    LIST = 3
    BOXES = 4


class Box(NamedTuple):
    name: str
    # Left, top, right and bottom, from 0 at the picture's top left edge.
    corners: tuple[float, ...]
    mark: int = PLAIN


@dataclass(frozen=True)
class Entry:
    """One image in one split."""

    path: Path
    # None where nothing has labelled the image. An image with boxes has none but those.
    labels: tuple[str, ...] | None = ()
    part: str | None = None
    # The patient or other source that must stay on one side of a split.
    group: str = ""
    unsure: tuple[str, ...] = ()
    # As a list wrote it. By default, the path under the reading's root.
    name: str = ""
    boxes: tuple[Box, ...] = ()
    # The height and width that the boxes refer to, where their file states them.
    size: tuple[float, float] | None = None
    # Whether the boxes are fractions of the upright picture, not pixels.
    fractions: bool = False
    # A finished target, where the reading names its `task`. It numbers the classes as the reading declares them.
    target: Target | None = None


@dataclass(eq=False)
class Reading:
    # For messages, such as "COCO boxes in train/_annotations.coco.json".
    what: str
    evidence: Evidence
    root: Path
    entries: list[Entry] = field(default_factory=list)
    # The files that the labels were read from.
    files: set[Path] = field(default_factory=set)
    # Why the labels can't be used as they are. It is raised only if this reading is chosen.
    problem: str | None = None
    # Classes in the order that a file lists them, with or without an image.
    declared: list[str] = field(default_factory=list)
    # The task of the entries' finished targets. Otherwise it follows from their labels or boxes.
    task: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The names that each remark applies to.
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def labelled(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.labels is not None]

    @property
    def classes(self) -> set[str]:
        return {label for entry in self.entries for label in entry.labels or ()}

    def name(self, path: Path) -> str:
        return name_under(self.root, path)
