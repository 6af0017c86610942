"""Image files as a data set: found, checked by their headers, and decoded when asked for."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_resnet.console import progress
from keras_resnet.data.dataset import SPLIT_NAMES, Dataset, Split, are_glyphs
from keras_resnet.data.decoding import decode, opened
from keras_resnet.errors import UnreadableImage, UserError

SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}


@dataclass(frozen=True)
class Listed:
    path: Path
    name: str
    label: str
    part: str


class PhotoFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = [str(path) for path in paths]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return decode(Path(self.paths[index]))


def visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in SYSTEM_FILES)


def files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real not in ancestors:
        for path in visible(folder):
            yield from files_under(path, ancestors | {real}) if path.is_dir() else [path]


def read_folder(root: Path) -> Dataset:
    folders = _class_folders(root)
    parts = [(SPLIT_NAMES[folder.name.lower()], folder) for folder in folders if folder.name.lower() in SPLIT_NAMES]
    left_out = {}
    # `train` may also be a class, beside `bus` and `car`: a split holds folders, a class holds files.
    if any(_class_folders(folder) for _, folder in parts):
        for folder in set(folders) - {folder for _, folder in parts}:
            left_out[f"{folder.name}/"] = "not a train, val or test folder"
    elif parts and len(parts) == len(folders):
        raise UserError(f"{parts[0][1]} has no class folders. Put each class's images in a folder of its own.")
    elif len(folders) == 1 and len(_class_folders(folders[0])) > 1:
        return read_folder(folders[0])
    else:
        parts = [("train", root)]

    listed = []
    for part, folder in parts:
        for entry in visible(folder):
            if entry.is_file():
                left_out[_name(entry, root)] = "not in a class folder"
        for entry in _class_folders(folder):
            listed += [Listed(path, _name(path, root), _text(entry.name), part) for path in files_under(entry)]
    if not listed:
        raise UserError(f"{root} has no class folders with images. Put each class's images in a folder of its own.")
    return from_listing(listed, str(root.resolve()), left_out)


def from_listing(listed: Sequence[Listed], source: str, left_out: dict[str, str]) -> Dataset:
    usable, sizes = [], set()
    with progress("Checking files", len(listed)) as bar:
        for entry in listed:
            try:
                with opened(entry.path) as image, entry.path.open("rb") as file:
                    usable.append((entry, hashlib.file_digest(file, "sha256").hexdigest()[:32]))
                    sizes.add((image.height, image.width, 3))
            except UnreadableImage as error:
                left_out[entry.name] = str(error)
            bar.update()
    if not usable:
        name, reason = list(left_out.items())[-1]
        raise UserError(f"{source} has no usable image. For example, {name}: {reason}.")

    trained = sorted({entry.label for entry, _ in usable if entry.part == "train"})
    spelling = {label: match_name(label, trained) or label for label in {entry.label for entry, _ in usable}}
    class_names = tuple(sorted(set(spelling.values())))
    position = {label: class_names.index(name) for label, name in spelling.items()}
    splits = {}
    for part in ("train", "val", "test"):
        if members := [pair for pair in usable if pair[0].part == part]:
            entries, digests = zip(*members, strict=True)
            files = PhotoFiles([entry.path for entry in entries])
            splits[part] = Split.whole(files, (position[e.label] for e in entries), (e.name for e in entries), digests)
    shape = sizes.pop() if len(sizes) == 1 else None
    return Dataset(source, class_names, splits, shape, photos=True, flip=not are_glyphs(class_names), left_out=left_out)


def match_name(name: str, known: Sequence[str]) -> str | None:
    """The known name that `name` stands for: itself, or the only one that differs just in case or accent coding."""
    if name in known:
        return name
    alike = [other for other in known if _text(other).casefold() == _text(name).casefold()]
    return alike[0] if len(alike) == 1 else None


def _class_folders(folder: Path) -> list[Path]:
    # A run or search kept inside the photo folder is no class.
    ours = ("run.json", "search.json", ".lock")
    return [p for p in visible(folder) if p.is_dir() and not any((p / name).exists() for name in ours)]


def _name(path: Path, root: Path) -> str:
    return _text(path.relative_to(root).as_posix())


def _text(name: str) -> str:
    # macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
