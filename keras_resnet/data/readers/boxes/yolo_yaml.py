"""The YAML file of a YOLO set: its class names, and where its splits lie."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from keras_resnet.data.readers.boxes.annotations import MAX_NAMES_FILE, content
from keras_resnet.data.readers.names import mentioned_split
from keras_resnet.data.readers.walking import start_of
from keras_resnet.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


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
        folder, entry = self.file.parent, _posix(entry)
        return [Path(os.path.normpath(path)) for path in (folder / _posix(self.base) / entry, folder / entry)]

    def endings(self, entry: str) -> Iterator[tuple[str, ...]]:
        """For a path from another machine, or Roboflow's `../train/images`. The longest comes first."""
        whole = PureWindowsPath(self.base, entry)
        parts = [name for name in whole.parts if name not in (whole.anchor, "..")]
        # `images` alone doesn't stand for `test/images`.
        last = max((n for n, name in enumerate(parts) if n >= len(parts) - 2 and mentioned_split(name)), default=None)
        return (tuple(parts[start:]) for start in range(len(parts) if last is None else last + 1))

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


def find_description(files: list[Path]) -> Description | None:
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
        found = yaml.load(content(path, MAX_NAMES_FILE), yaml.BaseLoader)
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


def _posix(written: str) -> str:
    return written.replace("\\", "/")
