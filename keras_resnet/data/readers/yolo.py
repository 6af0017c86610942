"""YOLO: a text file for each image with a row for each box, and a YAML file with the class names and the splits."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from keras_resnet.data.readers import annotations, paths
from keras_resnet.data.readers.annotations import MAX_IMAGE_FILE, MAX_SPLIT_FILE, centred, enclosing, lines_of, number
from keras_resnet.data.readers.paths import FileIndex, Mention, folded, is_file_name, parts_by_name, start_of
from keras_resnet.data.readers.reading import Box, Entry, Reading
from keras_resnet.errors import UserError

MAX_NAMES_FILE = 10**6
YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
ROW = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*\d+(\.0*)?([ \t,]+-?[\d.]+(e[-+]?\d+)?){4}", re.IGNORECASE)
NAMES_FILES = ("classes.txt", "labels.txt", "names.txt", "_classes.txt", "_darknet.labels")
# No box that is meant as fractions of its picture has a value this large.
MAX_FRACTION = 2
# Images that have a split, each with it.
Members = list[tuple[Path, str | None]]


@dataclass(frozen=True)
class Description:
    file: Path
    # Empty where the classes are only counted.
    names: dict[int, str]
    count: int | None
    base: str
    # Each split, with a folder or list as it is written.
    entries: tuple[tuple[str, str], ...]
    has_keypoints: bool

    def as_written(self, entry: str) -> list[Path]:
        base, entry = (each.replace("\\", "/") for each in (self.base, entry))
        return [Path(os.path.normpath(self.file.parent / start / entry)) for start in (base, "")]

    def endings(self, entry: str) -> Iterator[tuple[str, ...]]:
        """For a path from another machine, or Roboflow's `../train/images`. The longest comes first."""
        whole = PureWindowsPath(self.base, entry)
        parts = [name for name in whole.parts if name not in (whole.anchor, "..")]
        # `images` alone doesn't stand for `test/images`.
        splits = [n for n, name in enumerate(parts) if n >= len(parts) - 2 and paths.mentioned_split(name)]
        return (tuple(parts[start:]) for start in range(splits[-1] + 1 if splits else len(parts)))

    def folders(self) -> list[Path]:
        """Those with the images and their labels, for a file that is DATA. Its paths may then lead elsewhere."""
        home, found = self.file.parent, set()
        for _, entry in self.entries:
            written = self.as_written(entry)
            # A copy of a set still has the original's `path`, so what lies beside the file comes first.
            near = [path for path in written if path.is_relative_to(home)]
            near += [home.joinpath(*ending) for ending in self.endings(entry)]
            if place := next(filter(os.path.exists, [*near, *written]), None):
                above = (each.parent for each in [place, *place.parents][:3] if each.name.lower() == "images")
                found.add(home if place in near else next(above, place if place.is_dir() else place.parent))
        return sorted(folder for folder in found if not found.intersection(folder.parents)) or [home]


def _find_description(files: list[Path]) -> Description | None:
    """Two downloads each number their classes from 0, so one file never speaks for the other's labels."""
    found = [each for path in files if path.suffix.lower() in YAML_SUFFIXES and (each := read_description(path))]
    found.sort(key=lambda each: (not each.entries, len(each.file.parts), each.file.stem != "data"))
    for other in found[1:]:
        first = found[0]
        is_variant = other.file.parent == first.file.parent and (
            first.file.stem == "data" or other.entries == first.entries
        )
        if (other.names and other.names != first.names) or (other.entries and not is_variant):
            raise UserError(f"{first.file} and {other.file} each describe a set of YOLO data. Give one as DATA.")
    return found[0] if found else None


def read_description(path: Path) -> Description | None:
    if not re.search(rb"\b(names|nc)[\"']?\s*:", start_of(path, MAX_NAMES_FILE)):
        return None
    try:
        # This loader builds only text, lists and dicts, so the classes `no` and `007` keep their names.
        found = yaml.load(annotations.content(path, MAX_NAMES_FILE), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(found, dict) or not ("names" in found or ("nc" in found and "train" in found)):
        return None
    names = _names(found.get("names") or [], path)
    count = "".join(_texts(found, "nc", path))
    entries = tuple((part, entry) for key, part in SPLIT_KEYS.items() for entry in _texts(found, key, path))
    base = "".join(_texts(found, "path", path))
    return Description(path, names, _whole(count), base, entries, "kpt_shape" in found)


def _names(written: Any, path: Path) -> dict[int, str]:
    pairs = enumerate(written) if isinstance(written, list) else written.items() if isinstance(written, dict) else None
    names = {}
    for key, name in [("", "")] if pairs is None else pairs:
        if (index := _whole(str(key))) is None or not isinstance(name, str) or not name.strip():
            raise UserError(f"In {path}, `names` should list the classes, or give each one's number, as in `0: cat`.")
        names[index] = name.strip()
    return names


def _whole(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\d{1,9}", text.strip()) else None


def _texts(found: dict[str, Any], key: str, path: Path) -> list[str]:
    values = found[key] if isinstance(found.get(key), list) else [found.get(key, "")]
    if not all(isinstance(value, str) and "\0" not in value for value in values):
        raise UserError(f"In {path}, `{key}` should be one plain value, or a list of them.")
    return [value.strip() for value in values if value.strip() not in ("", "null", "~", "None")]


def read_yolo(index: FileIndex, files: list[Path], *, chosen: bool = False) -> Reading | None:
    """`chosen` says that the YAML file is DATA, so that the user has asked for its images alone."""
    texts = [path for path in files if path.suffix.lower() == ".txt"]
    labels = _label_files(index, texts)
    if not any(ROW.match(start_of(path)) for path in labels.values()):
        return None
    description, used = _find_description(files), set(labels.values())
    reading, rest = (
        annotations.box_reading("YOLO", index.root, list(used)),
        [path for path in texts if path not in used],
    )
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
    reading.left_out |= {reading.name(path): annotations.MISSING for path in rest if ROW.match(start_of(path))}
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
    return any(is_file_name(line.strip()) for line in first)


def _listed(path: Path, index: FileIndex, reading: Reading) -> list[Path]:
    reading.files.add(path)
    mentions = [Mention(line, path) for line in lines_of(path, MAX_SPLIT_FILE) if line]
    return list(annotations.mentioned_images(reading, index, mentions).values())


class _Namer:
    """The YAML file names the classes, or else the list of names that lies nearest to a label file."""

    def __init__(self, description: Description | None, files: list[Path], reading: Reading) -> None:
        self.description, self.reading = description, reading
        self.lists = [path for path in files if folded(path.name) in NAMES_FILES or path.suffix.lower() == ".names"]
        self._names_in = cache(self._names)

    def name(self, written: str, path: Path, where: str) -> str:
        source, names = self._names_in(path.parent)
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
            values = values[:4]
            corners = centred(*values)
        elif len(values) >= 6 and len(values) % 2 == 0:
            corners = enclosing(values)
        else:
            raise UserError(f"There are {len(values) + 1} values in {where}. A box is: class x y width height.")
        if max(values) > MAX_FRACTION:
            raise UserError(f"The box in {where} looks like pixels. YOLO's values are fractions of the picture.")
        boxes.append(Box(namer.name(label, path, where), corners))
    return boxes
