"""Images that only stand for others: masks of the photos, and second copies of whole folders."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from keras_resnet.data.decoding import decode
from keras_resnet.data.readers.names import GENERIC, MASK, mentioned_split, words
from keras_resnet.errors import UnreadableImage

MASK_ENDING = re.compile(r"[ _.-](mask|segmentation|gt)([ _-]?\d+)?$", re.IGNORECASE)


def _by_folder(images: Iterable[Path]) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for path in images:
        folders[path.parent].append(path)
    return dict(folders)


def find_masks(images: Sequence[Path], root: Path) -> set[Path]:
    """Files like `7_mask.png` beside `7.png`, and folders like `masks` whose photos are there too."""
    folders, masks = _by_folder(images), set[Path]()
    for paths in folders.values():
        stems = {path.stem for path in paths}
        masks |= {
            path for path in paths if (end := MASK_ENDING.search(path.stem)) and path.stem[: end.start()] in stems
        }

    tree = {each for folder in folders for each in (folder, *folder.parents) if root in each.parents}
    named = {folder for folder in tree if MASK & set(words(folder.name))}
    unnamed, contents, photos = _by_folder(tree - named), defaultdict[Path, list[Path]](list), set[str]()
    for folder, paths in folders.items():
        above = named.intersection([folder, *folder.parents])
        photos.update(() if above else (path.stem for path in paths))
        for each in above:
            contents[each] += paths
    for folder, inside in contents.items() if photos else ():
        siblings = unnamed.get(folder.parent, [])
        # `mask` is also a class of faces and `Mustang GT` one of cars, whose files may be numbered like the others.
        twinned = 2 * sum(MASK_ENDING.sub("", path.stem) in photos for path in inside) > len(inside)
        if _is_pair(folder, siblings) or (twinned and all(map(_is_flat, inside[:3]))):
            masks.update(inside)
    return masks


def _is_pair(folder: Path, siblings: list[Path]) -> bool:
    """`masks` beside `images` alone, or `Trout/Trout GT` beside `Trout/Trout`."""
    rest = [word for word in words(folder.name) if word not in MASK | GENERIC]
    twins = [other for other in siblings if [word for word in words(other.name) if word not in GENERIC] == rest]
    named_alike = bool(twins) and twins == siblings and all(words(other.name) for other in twins)
    return named_alike and rest in ([], words(folder.parent.name))


def _is_flat(path: Path) -> bool:
    """Whether an image is made of even areas, as no photo is."""
    try:
        pixels = decode(path)
    except UnreadableImage:
        return False
    return bool(np.mean(pixels[1:] == pixels[:-1]) > 0.9)


def duplicated_folders(images: Sequence[Path], root: Path) -> list[Path]:
    """Folders that repeat the names and bytes of others in the same split, as an archive unpacked twice does."""
    folders = _by_folder(images)
    alike = defaultdict(list)
    for folder in sorted(folders, key=lambda folder: (len(folder.parts), folder)):
        splits = frozenset(filter(None, map(mentioned_split, folder.relative_to(root).parts)))
        alike[folder.name.casefold(), splits, *(path.name for path in folders[folder])].append(folder)

    # For each folder that may be a copy, the folders of images in it that are.
    repeated = defaultdict(set)
    for first, *others in alike.values():
        for other in others:
            if all(map(_same_bytes, folders[first], folders[other])):
                repeated[_top_of_copy(first, other)].add(other)
    return [
        top
        for top, copies in sorted(repeated.items())
        if copies == {folder for folder in folders if folder.is_relative_to(top)}
        # One folder alone may be the same photos under another class, which is reported as a conflict.
        and (len(copies) > 1 or len(folders.get(top, ())) > 1)
    ]


def _same_bytes(first: Path, other: Path) -> bool:
    return first.is_file() and other.is_file() and filecmp.cmp(first, other, shallow=False)


def _top_of_copy(first: Path, other: Path) -> Path:
    """The folder where the copy's path parts from the original's."""
    while first.name == other.name:
        first, other = first.parent, other.parent
    return other
