"""A reader's evidence, which is the labels that it recognised and the files that those explain, and its data set."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from keras_resnet.config.data import DataOptions
from keras_resnet.console import tracked
from keras_resnet.data.cache import TemporaryFolder
from keras_resnet.data.dataset import PARTS, Dataset, Split, match_name
from keras_resnet.data.decoding import is_16_bit, opened, stored_orientation, upright_size
from keras_resnet.data.readers.paths import SOURCES, is_batch, is_serial, name_under
from keras_resnet.data.targets import PLAIN, Labels, Target
from keras_resnet.errors import UnreadableImage, UserError


class Hints(NamedTuple):
    """What the user said of DATA. The classes and task of a model that it is meant for settle what that leaves open."""

    options: DataOptions
    classes: Sequence[str] = ()
    model_task: str | None = None

    @property
    def task(self) -> str | None:
        return self.options.task or self.model_task

    @property
    def wants_boxes(self) -> bool | None:
        """None where the data decides."""
        if not self.options.task and (self.options.boxes is not None or self.options.class_level):
            return bool(self.options.boxes)
        return self.task == "detect" if self.task else None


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
    # Named by a reader of boxes or of finished targets. Otherwise it follows from the labels.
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


class Photo(NamedTuple):
    """An entry whose file has a sound header."""

    entry: Entry
    digest: str
    # The upright height and width, and the EXIF orientation that boxes may have to follow.
    size: tuple[int, int]
    orientation: int
    has_16_bit: bool


class PhotoFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = [str(path) for path in paths]
        # Holds on to the folder that an archive was unpacked into.
        self.folder: TemporaryFolder | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Path:
        return Path(self.paths[index])


def label_dataset(reading: Reading, source: Path, options: DataOptions) -> Dataset:
    """Of labels for whole images. The declared classes come first, in their order, and the others are sorted."""
    entries = usable_entries(reading, options)
    photos = checked_photos(entries, reading, source)
    if reading.task:
        finished = [cast(Target, each.entry.target) for each in photos]
        return photo_dataset(reading, source, photos, finished, reading.declared)
    trained = sorted({label for entry in entries if entry.part in (None, "train") for label in entry.labels or ()})
    spelling = {label: match_name(label, trained) or label for label in reading.classes}
    rank = {name: index for index, name in enumerate(reading.declared)}
    used = {spelling[label] for entry in entries for label in entry.labels or ()}
    number = {name: n for n, name in enumerate(sorted(used, key=lambda name: (rank.get(name, len(rank)), name)))}

    def numbers(labels: Sequence[str] | None) -> list[int]:
        return sorted({number[spelling[label]] for label in labels or () if label in spelling})

    reading.task = "classify" if all(len(e.labels or ()) == 1 and not e.unsure for e in entries) else "multilabel"
    targets = [Labels(numbers(each.entry.labels), numbers(each.entry.unsure)) for each in photos]
    sound = {each.entry.name for each in photos}
    unreadable = {label: each.name for each in entries if each.name not in sound for label in numbers(each.labels)}
    return replace(photo_dataset(reading, source, photos, targets, number), unreadable=unreadable)


def photo_dataset(
    reading: Reading, source: Path, photos: Sequence[Photo], targets: Sequence[Target], class_names: Iterable[str]
) -> Dataset:
    splits = {}
    for part in PARTS:
        if rows := [row for row, each in enumerate(photos) if (each.entry.part or "train") == part]:
            entries = [photos[row].entry for row in rows]
            files, names = PhotoFiles([each.path for each in entries]), (each.name for each in entries)
            labels, digests = (targets[row] for row in rows), (photos[row].digest for row in rows)
            splits[part] = Split.whole(files, labels, names, digests, (each.group for each in entries))
    return Dataset(
        str(source),
        tuple(class_names),
        splits,
        np.array([each.size for each in photos]),
        task=str(reading.task),
        photos=True,
        has_16_bit=any(each.has_16_bit for each in photos),
        left_out=reading.left_out,
        notes=(f"The labels are {reading.what}.", *reading.notes),
    )


def checked_photos(entries: Sequence[Entry], reading: Reading, source: Path) -> list[Photo]:
    """Only the headers are parsed. The files that fail are left out by name."""
    photos = []
    for entry in tracked("Checking files", entries, len(entries)):
        try:
            with opened(entry.path) as image, entry.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
                orientation = stored_orientation(image) if entry.boxes else 1
                photos.append(Photo(entry, digest, upright_size(image), orientation, is_16_bit(image)))
        except UnreadableImage as error:
            reading.left_out[entry.name] = str(error)
    if not photos:
        raise UserError(f"{source} has no usable image. For example, {entry.name}: {reading.left_out[entry.name]}.")
    return photos


def usable_entries(reading: Reading, options: DataOptions) -> list[Entry]:
    """The labelled entries, each once, and with its name and its group."""
    _leave_out_unlabelled(reading)
    entries = reading.labelled
    if not (options.group_column or any(entry.group for entry in entries)):
        entries = _grouped_by_folders(entries, reading)
    return [
        replace(entry, name=entry.name or reading.name(entry.path)) for entry in _without_linked_duplicates(entries)
    ]


def _leave_out_unlabelled(reading: Reading) -> None:
    """A whole folder of them goes under its own name."""
    labelled = {entry.path.parent for entry in reading.labelled} | {reading.root}
    rest = [entry for entry in reading.entries if entry.labels is None]
    counts, boxes = Counter(entry.path.parent for entry in rest), reading.evidence == Evidence.BOXES
    for entry in rest:
        if (folder := entry.path.parent) in labelled or counts[folder] == 1:
            reason = "has no annotation" if boxes else "has no label"
            reading.left_out.setdefault(entry.name or reading.name(entry.path), reason)
        else:
            reason = "without annotations" if boxes else "in no split, class folder or list"
            reading.left_out[f"{reading.name(folder)}/"] = f"{counts[folder]} images {reason}"


def _without_linked_duplicates(entries: list[Entry]) -> list[Entry]:
    """A folder that links reach a second time in one split counts once, where it really is."""
    first: dict[tuple[Path, str | None], Path] = {}
    folders = {(entry.path.parent, entry.part or "") for entry in entries}
    for _, folder, part in sorted((sum(p.is_symlink() for p in [f, *f.parents]), f, part) for f, part in folders):
        first.setdefault((folder.resolve(), part or None), folder)
    kept = {(folder, part) for (_, part), folder in first.items()}
    return [entry for entry in entries if (entry.path.parent, entry.part) in kept]


def _grouped_by_folders(entries: list[Entry], reading: Reading) -> list[Entry]:
    """Patients' folders are groups, and so are serial-numbered folders inside a class folder."""

    @cache
    def group_of(folder: Path, labels: tuple[str, ...]) -> str:
        classes, in_class = {name for label in labels for name in label.split("/")}, False
        for name in reading.name(folder).split("/") if reading.root in folder.parents else ():
            if name in classes:
                in_class = True
            elif is_batch(name, SOURCES) or (in_class and is_serial(name)):
                return name
        return ""

    found = [replace(entry, group=group_of(entry.path.parent, entry.labels)) for entry in entries]
    if not (example := next((entry.group for entry in found if entry.group), None)):
        return entries
    if len({(entry.labels, entry.group) for entry in found}) == len({entry.labels for entry in found}):
        reading.notes.append(f"Each class has only one folder such as {example}/, so a split has to divide it.")
        return entries
    reading.notes.append(f"Each folder such as {example}/ stays on one side of a split.")
    return found
