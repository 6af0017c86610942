"""YOLO: a text file for each image, with a row for each box."""

import os
import re
from collections import defaultdict
from pathlib import Path

from keras_resnet.data.readers.boxes.annotations import (
    MAX_IMAGE_FILE,
    MAX_NAMES_FILE,
    MAX_SPLIT_FILE,
    MISSING,
    Annotation,
    Box,
    Reading,
    lines_of,
    number,
    start_of,
)
from keras_resnet.data.readers.boxes.pictures import Pictures, parts_by_name, plain, stem_of
from keras_resnet.data.readers.boxes.yolo_yaml import Description, find_description
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES
from keras_resnet.errors import UserError

ROW = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*\d+(\.0*)?([ \t,]+-?[\d.]+(e[-+]?\d+)?){4}", re.IGNORECASE)
NAMES_FILES = ("classes.txt", "labels.txt", "names.txt", "_classes.txt", "_darknet.labels")
# No box that is meant as fractions of its picture has a value this large.
MAX_FRACTION = 2
# Images that have a split, each with it.
Members = list[tuple[Path, str | None]]


def read_yolo(pictures: Pictures, others: list[Path]) -> Reading | None:
    texts = [path for path in others if path.suffix.lower() == ".txt"]
    labels = _label_files(pictures, texts)
    if not any(ROW.match(start_of(path)) for path in labels.values()):
        return None
    description = find_description(others, pictures.root)
    reading = Reading("YOLO", pictures.root, described=description is not None)
    used = set(labels.values())
    rest = [path for path in texts if path not in used]
    if description and description.entries:
        members = _described_members(description, pictures, rest, reading)
    else:
        members = _listed_members(pictures, rest, reading)

    namer = _Namer(description, [path for path in others if path not in used], reading)
    labelled = {image.parent for image in labels}
    for image, part in members:
        if image in labels:
            boxes = _boxes(labels[image], namer, bool(description and description.has_keypoints))
            reading.add(Annotation(image, boxes, part, fractions=True))
        # A folder without any label file has not been labelled, unless it is named for that.
        elif image.parent in labelled or re.search("background|negative", plain(image.parent.name)):
            reading.add(Annotation(image, [], part, fractions=True))
            reading.remarks["Images without a label file count as background"].append(reading.name(image))
    chosen = {image for image, _ in members}
    reading.left_out |= {reading.name(image): "in no split" for image in labels if image not in chosen}
    reading.left_out |= {reading.name(path): MISSING for path in rest if ROW.match(start_of(path))}
    return reading


def _label_files(pictures: Pictures, texts: list[Path]) -> dict[Path, Path]:
    """A label file lies where the image's last `images` folder is `labels`, or beside it, or else has its name."""
    by_place = {(plain(str(path.parent)), stem_of(path.stem)): path for path in texts}
    found = {}
    for image in pictures.images if texts else ():
        folder = plain(str(image.parent))
        twin = "/labels/".join(f"{folder}/".rsplit("/images/", 1))[:-1]
        if path := by_place.get((twin, stem_of(image.name))) or by_place.get((folder, stem_of(image.name))):
            found[image] = path
    for path in sorted(set(texts) - set(found.values())):
        if pictures.named(path.stem) and (not (start := start_of(path).strip()) or ROW.match(start)):
            match = pictures.find(path.stem, path, pictures.part(path))
            if match and match not in found:
                found[match] = path
    return found


def _described_members(description: Description, pictures: Pictures, texts: list[Path], reading: Reading) -> Members:
    inside = defaultdict(list)
    for image in pictures.images:
        for folder in image.parents[: len(image.parts) - len(pictures.root.parts)]:
            inside[folder].append(image)
    splits: dict[str, list[Path]] = defaultdict(list)
    absent = []
    for part, entry in description.entries:
        if (place := _place(description, entry, [*inside, *texts])) is None:
            absent.append(f"{part}: {entry}")
        else:
            splits[part] += inside.get(place) or _listed(place, pictures, reading)
    if absent and "train" not in splits and (not splits or absent[0].startswith("train")):
        raise UserError(
            f"{description.file} has `{absent[0]}`, and there are no such images in {pictures.root}. "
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
    names = {path: tuple(map(plain, path.parts)) for path in places}
    for ending in description.endings(entry):
        beside = tuple(map(plain, (*description.file.parent.parts, *ending)))
        alike = [path for path, own in names.items() if own[-len(ending) :] == beside[-len(ending) :]]
        if len(alike := [path for path in alike if names[path] == beside] or alike) == 1:
            return alike[0]
    return None


def _listed_members(pictures: Pictures, texts: list[Path], reading: Reading) -> Members:
    """Without a YAML file, Darknet's `train.txt` and its like give the splits, or else the folders do."""
    lists = {path: part for path, part in parts_by_name(texts).items() if part and _lists_images(path)}
    members: Members = [(image, part) for path, part in lists.items() for image in _listed(path, pictures, reading)]
    listed = {image for image, _ in members}
    rest = [(image, pictures.part(image)) for image in pictures.images if image not in listed]
    return members + [(image, part) for image, part in rest if (part or "train") not in lists.values()]


def _lists_images(path: Path) -> bool:
    first = start_of(path).decode(errors="replace").strip().splitlines()[:1]
    return any(Path(line.strip()).suffix.lower() in IMAGE_SUFFIXES for line in first)


def _listed(path: Path, pictures: Pictures, reading: Reading) -> list[Path]:
    found = []
    for line in filter(None, lines_of(path, MAX_SPLIT_FILE)):
        if image := pictures.find(line, path):
            found.append(image)
        else:
            reading.left_out[f"{line} in {reading.name(path)}"] = MISSING
    return found


class _Namer:
    """The YAML file names the classes, or else the list of names that lies nearest to a label file."""

    def __init__(self, description: Description | None, files: list[Path], reading: Reading) -> None:
        self.description, self.reading = description, reading
        self.lists = [path for path in files if plain(path.name) in NAMES_FILES or path.suffix.lower() == ".names"]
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
        self.reading.declared.update(names.values())
        return source, names


def _boxes(path: Path, namer: _Namer, has_keypoints: bool) -> list[Box]:
    """A row is the class, then the centre's x and y, the width and the height, or else the points of an outline."""
    boxes = []
    for index, line in enumerate(lines_of(path, MAX_IMAGE_FILE), 1):
        if not line or line.startswith("#"):
            continue
        (label, *cells), where = re.split(r",?\s+|,(?!\S*\s)", line), f"line {index} of {path}"
        values = [number(cell, f"Each value in {where}") for cell in cells]
        # A fifth value is a prediction's confidence, or a track's number.
        if len(values) in (4, 5) or (has_keypoints and len(values) > 4):
            x, y, width, height = values = values[:4]
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(values) >= 6 and len(values) % 2 == 0:
            corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        else:
            raise UserError(f"There are {len(values) + 1} values in {where}. A box is: class x y width height.")
        if max(values) > MAX_FRACTION:
            raise UserError(f"The box in {where} looks like pixels. YOLO's values are fractions of the picture.")
        boxes.append(Box(namer.name(label, path, where), corners))
    return boxes
