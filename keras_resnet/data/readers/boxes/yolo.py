"""YOLO: a text file for each image, with a row for each box."""

import os
import re
from collections import defaultdict
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.readers.boxes.annotations import (
    MAX_IMAGE_FILE,
    MAX_NAMES_FILE,
    MAX_SPLIT_FILE,
    box_reading,
    enclosing,
    lines_of,
    number,
)
from keras_resnet.data.readers.boxes.yolo_yaml import Description, find_description
from keras_resnet.data.readers.index import FileIndex, Mention, parts_by_name
from keras_resnet.data.readers.names import folded
from keras_resnet.data.readers.reading import MISSING, Box, Entry, Reading
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES, start_of
from keras_resnet.errors import UserError

ROW = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*\d+(\.0*)?([ \t,]+-?[\d.]+(e[-+]?\d+)?){4}", re.IGNORECASE)
NAMES_FILES = ("classes.txt", "labels.txt", "names.txt", "_classes.txt", "_darknet.labels")
# No box that is meant as fractions of its picture has a value this large.
MAX_FRACTION = 2
# Images that have a split, each with it.
Members = list[tuple[Path, str | None]]


def read_yolo(index: FileIndex, files: list[Path], options: DataOptions, *, chosen: bool = False) -> Reading | None:
    """`chosen` says that the YAML file is DATA, so that the user has asked for its images alone."""
    texts = [path for path in files if path.suffix.lower() == ".txt"]
    labels = _label_files(index, texts)
    if not any(ROW.match(start_of(path)) for path in labels.values()):
        return None
    description, used = find_description(files), set(labels.values())
    reading, rest = box_reading("YOLO", index.root, list(used)), [path for path in texts if path not in used]
    if description and description.entries:
        members = _described_members(description, index, rest, reading)
    else:
        members = _listed_members(index, rest, reading)
    # A split that nothing lists still counts, by its folder.
    listed, parts = {image for image, _ in members}, {part for _, part in members}
    unlisted = [(image, index.part(image)) for image in index.files if image not in listed]
    members += [(image, part) for image, part in unlisted if (part or "train") not in parts]
    folders, listed = {image.parent for image, _ in members}, {image for image, _ in members}
    for image in (image for image in labels if image not in listed):
        if description and image.parent not in folders and not chosen:
            raise UserError(
                f"{image.parent} has labelled images that {description.file} leaves out. "
                "Add the folder there, or give that file as DATA to go without them."
            )
        reading.left_out[reading.name(image)] = "in no split"

    namer = _Namer(description, [path for path in files if path not in used], reading)
    labelled = {image.parent for image in labels}
    for image, part in members:
        if image in labels:
            boxes = _boxes(labels[image], namer, bool(description and description.has_keypoints))
            reading.entries.append(Entry(image, part=part, boxes=tuple(boxes), fractions=True))
        # A folder without any label file has not been labelled, unless it is named for that.
        elif image.parent in labelled or re.search("background|negative", folded(image.parent.name)):
            reading.entries.append(Entry(image, part=part, fractions=True))
            reading.remarks["Images without a label file count as background"].append(reading.name(image))
    reading.left_out |= {reading.name(path): MISSING for path in rest if ROW.match(start_of(path))}
    return reading


def _label_files(index: FileIndex, texts: list[Path]) -> dict[Path, Path]:
    """A label file lies where the image's last `images` folder is `labels`, or beside it, or else has its name."""
    by_place = {(folded(str(path.parent)), folded(path.stem)): path for path in texts}
    found = {}
    for image in index.files if texts else ():
        folder, stem = folded(str(image.parent)), folded(image.stem)
        twin = "/labels/".join(f"{folder}/".rsplit("/images/", 1))[:-1]
        if path := by_place.get((twin, stem)) or by_place.get((folder, stem)):
            found[image] = path
    rest = sorted(set(texts) - set(found.values()))
    rest = [path for path in rest if not (start := start_of(path).strip()) or ROW.match(start)]
    return {image: path for path, image in zip(rest, index.beside(rest), strict=True) if image} | found


def _described_members(description: Description, index: FileIndex, texts: list[Path], reading: Reading) -> Members:
    inside = defaultdict(list)
    for image in index.files:
        for folder in image.parents[: len(image.parts) - len(index.root.parts)]:
            inside[folder].append(image)
    splits: dict[str, list[Path]] = defaultdict(list)
    absent = []
    for part, entry in description.entries:
        if (place := _place(description, entry, [*inside, *texts])) is None:
            absent.append(f"{part}: {entry}")
        else:
            splits[part] += inside.get(place) or _listed(place, index, reading)
    if absent and "train" not in splits and (not splits or absent[0].startswith("train")):
        raise UserError(
            f"{description.file} has `{absent[0]}`, and there are no such images in {index.root}. "
            "Mend the path. One that leads elsewhere is followed only if the YAML file itself is DATA."
        )
    if absent:
        reading.remarks[f"Splits of {description.file.name} that aren't there are left out"] += absent
    for part, earlier in ("test", "val"), ("test", "train"), ("val", "train"):
        # The format demands a validation split, so people repeat another.
        if splits.get(part) and set(splits[part]) == set(splits.get(earlier, ())):
            reading.remarks["Splits that only repeat another are ignored"].append(part)
            del splits[part]
    return [(image, part) for part, images in splits.items() for image in images]


def _place(description: Description, entry: str, places: list[Path]) -> Path | None:
    """The folder or list that an entry means, among those of the data."""
    if found := next((path for path in description.as_written(entry) if path in places), None):
        return found
    names = {path: tuple(map(folded, path.parts)) for path in places}
    for ending in description.endings(entry):
        beside = tuple(map(folded, (*description.file.parent.parts, *ending)))
        alike = [path for path, own in names.items() if own[-len(ending) :] == beside[-len(ending) :]]
        if len(alike := [path for path in alike if names[path] == beside] or alike) == 1:
            return alike[0]
    return None


def _listed_members(index: FileIndex, texts: list[Path], reading: Reading) -> Members:
    """Without a YAML file, Darknet's `train.txt` and its like give the splits."""
    lists = {path: part for path, part in parts_by_name(texts).items() if part and _lists_images(path)}
    return [(image, part) for path, part in lists.items() for image in _listed(path, index, reading)]


def _lists_images(path: Path) -> bool:
    first = start_of(path).decode(errors="replace").strip().splitlines()[:1]
    return any(Path(line.strip()).suffix.lower() in IMAGE_SUFFIXES for line in first)


def _listed(path: Path, index: FileIndex, reading: Reading) -> list[Path]:
    lines = list(filter(None, lines_of(path, MAX_SPLIT_FILE)))
    found = index.find([Mention(line, path) for line in lines])
    reading.files.add(path)
    missing = (line for line, image in zip(lines, found, strict=True) if not image)
    reading.left_out |= {f"{line} in {reading.name(path)}": MISSING for line in missing}
    return list(filter(None, found))


class _Namer:
    """The YAML file names the classes, or else the list of names that lies nearest to a label file."""

    def __init__(self, description: Description | None, files: list[Path], reading: Reading) -> None:
        self.description, self.reading = description, reading
        self.lists = [path for path in files if folded(path.name) in NAMES_FILES or path.suffix.lower() == ".names"]
        self._by_folder: dict[Path, tuple[Path | None, dict[int, str]]] = {}

    def name(self, written: str, path: Path, where: str) -> str:
        if path.parent not in self._by_folder:
            self._by_folder[path.parent] = self._names(path.parent)
        source, names = self._by_folder[path.parent]
        value = number(written, f"The class in {where}")
        count = self.description.count if self.description else None
        if value in names:
            return names[int(value)]
        if names or value < 0 or not value.is_integer() or (count and value >= count):
            known = f"{source.name} has {len(names) or count}" if source else "classes are whole numbers"
            raise UserError(f"The class {written} in {where} is unknown: {known}, counted from 0.")
        return str(int(value))

    def _names(self, folder: Path) -> tuple[Path | None, dict[int, str]]:
        source, names = (self.description.file, self.description.names) if self.description else (None, {})
        if self.lists and not names:
            source = max(self.lists, key=lambda p: (len(os.path.commonpath([p, folder])), -len(p.parts)))
            names = {index: line for index, line in enumerate(lines_of(source, MAX_NAMES_FILE)) if line}
        if not names:
            remark = "With no names in a YAML file or classes.txt, classes are called by their numbers"
            self.reading.remarks[remark].append(self.reading.name(folder / "*.txt"))
        self.reading.declared += names.values()
        return source, names


def _boxes(path: Path, namer: _Namer, has_keypoints: bool) -> list[Box]:
    """A row is the class, then the centre's x and y, the width and the height, or else the points of an outline."""
    boxes = []
    for count, line in enumerate(lines_of(path, MAX_IMAGE_FILE), 1):
        if not line or line.startswith("#"):
            continue
        (label, *cells), where = re.split(r",?\s+|,(?!\S*\s)", line), f"line {count} of {path}"
        values = [number(cell, f"Each value in {where}") for cell in cells]
        # A fifth value is a prediction's confidence, or a track's number.
        if len(values) in (4, 5) or (has_keypoints and len(values) > 4):
            x, y, width, height = values = values[:4]
            corners: tuple[float, ...] = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(values) >= 6 and len(values) % 2 == 0:
            corners = enclosing(values)
        else:
            raise UserError(f"There are {len(values) + 1} values in {where}. A box is: class x y width height.")
        if max(values) > MAX_FRACTION:
            raise UserError(f"The box in {where} looks like pixels. YOLO's values are fractions of the picture.")
        boxes.append(Box(namer.name(label, path, where), corners))
    return boxes
