"""A folder of class folders, with or without splits."""

from collections.abc import Iterator
from pathlib import Path

from keras_resnet.data.class_names import as_text
from keras_resnet.data.dataset import SPLIT_NAMES, Dataset
from keras_resnet.data.photos import Listed, from_listing
from keras_resnet.errors import UserError

SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}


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
            listed += [Listed(path, _name(path, root), as_text(entry.name), part) for path in files_under(entry)]
    if not listed:
        raise UserError(f"{root} has no class folders with images. Put each class's images in a folder of its own.")
    return from_listing(listed, str(root.resolve()), left_out)


def _class_folders(folder: Path) -> list[Path]:
    # A run or search kept inside the photo folder is no class.
    ours = ("run.json", "search.json", ".lock")
    return [p for p in visible(folder) if p.is_dir() and not any((p / name).exists() for name in ours)]


def _name(path: Path, root: Path) -> str:
    return as_text(path.relative_to(root).as_posix())
