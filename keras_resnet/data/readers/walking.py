"""Find the files under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from keras_resnet.data.class_names import as_text
from keras_resnet.data.decoding import opened
from keras_resnet.errors import UnreadableImage

SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}
# A run, search, study or export among the photos has figures of its own.
OUR_FILES = {"run.json", "search.json", "study.json", "pruning.json", "saved_model.pb"}
LIST_SUFFIXES = {".csv", ".tsv", ".txt"}
# With formats that can't be read, so that a class of such files is missed aloud.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"),
    *(".jxl", ".jp2", ".ppm", ".pgm", ".svg", ".psd", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"),
}


def visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in SYSTEM_FILES)


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In sorted order. A link to a folder that leads back to here is not followed."""
    real = folder.resolve()
    if above and (any(each.is_relative_to(real) for each in above) or OUR_FILES & set(os.listdir(folder))):  # noqa: PTH208
        return
    for path in visible(folder):
        yield from files_under(path, (*above, real)) if path.is_dir() else [path]


def name_under(root: Path, path: Path) -> str:
    return as_text(path.as_posix().removeprefix(f"{root.as_posix().rstrip('/')}/"))


def is_image(path: Path) -> bool:
    """Whether a file is meant as an image, by its name or else by its content."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with opened(path):
            return True
    except UnreadableImage:
        return False
