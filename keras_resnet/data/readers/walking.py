"""Find the files under a folder."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from keras_resnet.data.dataset import as_text
from keras_resnet.data.decoding import opened
from keras_resnet.data.readers.names import mentioned_split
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


def start_of(path: Path, size: int = 4096) -> bytes:
    """Enough to tell what a file is, with the zeros of UTF-16 taken out."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size).replace(b"\0", b"")
    return b""


def repeated_folders(images: Sequence[Path], root: Path) -> list[Path]:
    """Folders that repeat the names and bytes of others in the same split, as an archive unpacked twice does."""
    folders, alike, repeated = defaultdict(list), defaultdict(list), defaultdict(set)
    for path in images:
        folders[path.parent].append(path)
    for folder in sorted(folders, key=lambda folder: (len(folder.parts), folder)):
        splits = frozenset(filter(None, map(mentioned_split, folder.relative_to(root).parts)))
        alike[folder.name.casefold(), splits, *(path.name for path in folders[folder])].append(folder)
    for first, *others in alike.values():
        for other in others:
            pairs = zip(folders[first], folders[other], strict=True)
            if all(a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False) for a, b in pairs):
                # The copy begins where its path parts from the original's.
                chains = zip([first, *first.parents], [other, *other.parents], strict=False)
                repeated[next(own for original, own in chains if original.name != own.name)].add(other)
    return [
        top
        for top, copies in sorted(repeated.items())
        if copies == {folder for folder in folders if folder.is_relative_to(top)}
        # One folder alone may be the same photos under another class, which is reported as a conflict.
        and (len(copies) > 1 or len(folders.get(top, ())) > 1)
    ]
