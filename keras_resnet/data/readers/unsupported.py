"""Labels that nothing here trains on: masks, and files in other formats. They are found so that none is passed over."""

import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from keras_resnet.data.decoding import opened
from keras_resnet.data.readers.index import FileIndex
from keras_resnet.data.readers.reading import Entry, Evidence, Reading
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES, name_under, start_of
from keras_resnet.errors import UnreadableImage

LABEL_SUFFIXES = {
    *(".json", ".jsonl", ".geojson", ".xml", ".txt", ".csv", ".tsv", ".pts"),
    *(".xlsx", ".xls", ".ods", ".mat", ".npy", ".parquet", ".tfrecord"),
}
READABLE = "Classes are read from folders and CSV lists, and boxes from Pascal VOC, COCO, YOLO, labelme and CSV files."
SAMPLES, SEARCHED_BYTES = 3, 2**20
# A mask is made of even areas in a few values. No photo is.
EVEN_SHARE, FEW_VALUES, FEW_VALUES_SHARE = 0.8, 32, 0.98


def read_masks(root: Path, images: list[Path]) -> Reading | None:
    """The photos that have a mask: an image of the same name and size, which is made of even areas."""
    kinds, twins = defaultdict(list), defaultdict(list)
    for path, kind, key in _kinds_and_keys(images):
        kinds[kind].append((path, key))
        twins[key].append((path, kind))
    masks: set[Path] = set()
    for kind, members in kinds.items():
        paired = [(path, key) for path, key in members if twins[key][0][1] != kind or twins[key][-1][1] != kind]
        if 2 * len(paired) < len(members):
            continue
        samples = paired[:: -(-len(paired) // SAMPLES)]
        others = ((path, (twin for twin, other in twins[key] if other != kind)) for path, key in samples)
        named = "mask" in kind[2:] and kind[:1] in {other[:1] for _, other in twins[paired[0][1]] if other != kind}
        if named or all(_is_mask(path, own) for path, own in others):
            masks.update(path for path, _ in members)
    keys = {key for members in kinds.values() for path, key in members if path in masks}
    photos = [Entry(path) for key in keys for path, _ in twins[key] if path not in masks]
    if not photos:
        return None
    what = f"masks, such as {name_under(root, min(masks))}"
    problem = f"The labels in {root} are {what}. That is segmentation, which can't be trained yet."
    return Reading(what, Evidence.UNSUPPORTED, root, photos, masks, problem)


def _kinds_and_keys(images: list[Path]) -> Iterator[tuple[Path, tuple[str, ...], tuple[str, ...]]]:
    """A file's kind is its folder, its suffix and the words that it shares with many. Its key is the rest."""
    by_folder = defaultdict(list)
    for path in images:
        by_folder[path.parent].append(path)
    for folder, paths in by_folder.items():
        tokens = [re.findall(r"[^\W_]+", path.stem.lower()) for path in paths]
        counts = Counter(token for own in tokens for token in set(own) if not token[0].isdigit())
        common = {token for token, count in counts.items() if count > max(2, len(paths) / 10)}
        for path, own in zip(paths, tokens, strict=True):
            key = tuple(re.sub(r"^\D+(?=\d+$)", "", token) for token in own if token not in common)
            yield path, (str(folder), path.suffix.lower(), *(token for token in own if token in common)), key


def _is_mask(path: Path, twins: Iterator[Path]) -> bool:
    with suppress(UnreadableImage):
        even, size, bands = _looks(path)
        for twin_even, twin_size, twin_bands in map(_looks, islice(twins, 2 * SAMPLES)) if even else ():
            # A drawing is even too, and then its mask is the one without colours.
            if twin_size in (size, size[::-1]) and (not twin_even or bands < 3 <= twin_bands):
                return True
    return False


def _looks(path: Path) -> tuple[bool, tuple[int, int], int]:
    """Whether an image is made of even areas, its size, and its number of bands."""
    with opened(path) as image:
        values = np.asarray(image if len(image.getbands()) == 1 else image.convert("L"))
        counts = np.sort(np.unique(values[::2, ::2], return_counts=True)[1])
        few = counts[-FEW_VALUES:].sum() >= FEW_VALUES_SHARE * counts.sum()
        even = few and len(values) > 1 and np.mean(values[1:] == values[:-1]) > EVEN_SHARE
        return bool(even), image.size, len(image.getbands())


def read_other_formats(index: FileIndex, files: list[Path]) -> Reading | None:
    """Files that no reader explains, and that are named after many of the images or name many of them."""
    about = {path: _images_of(path, index) for path in files if path.suffix.lower() in LABEL_SUFFIXES}
    images = {image for own in about.values() for image in own}
    # Only the start of a file is searched.
    if len(images) < max(SAMPLES, min(len(index.files) / 10, 100)):
        return None
    example = name_under(index.root, max(about, key=lambda path: len(about[path])))
    problem = f"{example} in {index.root} seems to hold labels, in a form that can't be read. {READABLE}"
    return Reading(
        f"the labels in {example}", Evidence.UNSUPPORTED, index.root, list(map(Entry, images)), problem=problem
    )


def _images_of(path: Path, index: FileIndex) -> set[Path]:
    if namesakes := index.candidates(name_under(index.root, path.with_suffix("")))[0]:
        return set(namesakes[:1])
    text = start_of(path, SEARCHED_BYTES)
    # A workbook is a zip file.
    with suppress(zipfile.BadZipFile, OSError, RuntimeError), zipfile.ZipFile(path) as book:
        cells = {"xl/sharedStrings.xml", "xl/worksheets/sheet1.xml", "content.xml"}.intersection(book.namelist())
        text = b" ".join(book.open(name).read(SEARCHED_BYTES) for name in cells)
    written = set(re.findall(r"[^\s\"'<>,;=][^\t\r\n\"'<>,;=]{0,254}", text.decode(errors="replace")))
    named = (
        name for each in written for name in {each, each.split()[0]} if Path(name).suffix.lower() in IMAGE_SUFFIXES
    )
    return {image for name in named for image in index.candidates(name)[0][:1]}
