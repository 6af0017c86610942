"""The one place that decides what a folder's labels are. Readers only give evidence."""

import os
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from keras_resnet.console import tracked
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.decoding import opened
from keras_resnet.data.readers import paths
from keras_resnet.data.readers.annotations import box_dataset
from keras_resnet.data.readers.box_tables import read_box_tables
from keras_resnet.data.readers.coco import read_coco
from keras_resnet.data.readers.folders import read_paths
from keras_resnet.data.readers.lists import read_list, read_lists
from keras_resnet.data.readers.paths import FileIndex, files_under, is_generic, is_image, name_under, start_of
from keras_resnet.data.readers.reading import Entry, Evidence, Hints, Reading, label_dataset
from keras_resnet.data.readers.voc_labelme import read_labelme, read_voc
from keras_resnet.data.readers.yolo import YAML_SUFFIXES, read_description, read_yolo
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.files import PREDICTION_HEADERS

BoxReader = Callable[[FileIndex, list[Path]], Reading | None]
FLAGS = {True: "--task detect", False: "--task classify"}
# Labels cover a weaker reading's images if they are on this share of them.
NEARLY_ALL = 0.9
# Files that name the images, and hold no labels.
NO_LABELS = re.compile(r"(licen[cs]e|readme)(\..*)?|credits|attributions?|.*(submission|predictions)", re.IGNORECASE)
LABEL_SUFFIXES = {
    *(".json", ".jsonl", ".geojson", ".xml", ".txt", ".csv", ".tsv", ".pts"),
    *(".xlsx", ".xls", ".ods", ".mat", ".npy", ".parquet", ".tfrecord"),
}
READABLE = "Classes are read from folders and CSV lists, and boxes from Pascal VOC, COCO, YOLO, labelme and CSV files."
SAMPLES, SEARCHED_BYTES = 3, 2**20
# A mask is made of even areas in a few values. No photo is.
EVEN_SHARE, FEW_VALUES, FEW_VALUES_SHARE = 0.8, 32, 0.98


def read_folder(root: Path, hints: Hints) -> Dataset:
    images, others, notes = _listed(root, [root])
    masks = _read_masks(root, images)
    photos = [path for path in images if not (masks and path in masks.files)]
    index, options, wants_boxes = FileIndex(root, lambda: photos), hints.options, hints.wants_boxes
    files = [path for path in others if _may_hold_labels(path)]

    readers: list[BoxReader] = [] if options.label_columns else [read_voc, read_coco, read_yolo, read_labelme]
    readers.append(partial(read_box_tables, options=options))
    readings = [found for read in readers if files and (found := _attempt(read, index, files))]
    explained = {path for each in readings for path in each.files}
    # A table of boxes is no list of classes, unless classes are wanted or it only labels a held-out split.
    taken = explained if any(map(_trains, readings)) and wants_boxes is not False else set()
    labels = read_paths(root, photos, hints)
    try:
        read_lists(index, [path for path in files if path not in taken], labels, hints)
    except UserError as error:
        labels = _faulty(index, Evidence.LIST, error)
    # One class alone is no rival to other labels.
    if labels.problem or (labels.labelled and (len(labels.classes) != 1 or not (readings or masks))):
        readings.append(labels)
    readings += filter(None, [masks, _read_other_formats(index, sorted(set(files) - explained - labels.files))])
    if not readings:
        hint = f" If a column of {min(labels.files).name} does, name it with --label-columns." if labels.files else ""
        raise UserError(f"Nothing in {root} labels its images.{hint} {READABLE}")

    chosen = _choose(readings, wants_boxes)
    chosen.notes[:0] = notes
    if masks:
        chosen.left_out |= {name_under(root, path): "a photo's mask" for path in sorted(masks.files)}
    if chosen.evidence == Evidence.BOXES:
        return box_dataset(chosen, photos, root.resolve(), options)
    unread = (path for path in others if path not in chosen.files and chosen.root in path.parents[1:])
    chosen.left_out |= {chosen.name(path): "not an image" for path in unread}
    return label_dataset(chosen, (root if chosen.files else chosen.root).resolve(), options)


def _choose(readings: list[Reading], wants_boxes: bool | None) -> Reading:
    """The one reading that explains all others. With two, or with one that can't be used, it says what to do."""
    wanted = [each for each in readings if wants_boxes is not None and _flag(each) == FLAGS[wants_boxes]] or readings
    best, *weaker = sorted(list(filter(_trains, wanted)) or wanted, key=_strength, reverse=True)
    others = [each for each in weaker if _flag(each) not in (None, _flag(best)) and not each.problem]
    offers = [f"{_flag(each)} would train on {each.what}." for each in others[:1]]
    if best.problem:
        raise UserError(" ".join([best.problem, *offers]))
    if rival := next((each for each in weaker if not _explains(best, each)), None):
        pairs = zip(map(_flag, (best, rival)), ("first", "second"), strict=True)
        ways = " or ".join(f"{flag} for the {which}" for flag, which in pairs if flag)
        advice = "Move one away, or give its file as DATA" if _flag(best) == _flag(rival) else f"Give {ways}"
        raise UserError(f"{best.root} has two sets of labels: {best.what}, and {rival.what}. {advice}.")
    best.notes += offers
    return best


def _flag(reading: Reading) -> str | None:
    return None if reading.evidence == Evidence.UNSUPPORTED else FLAGS[reading.evidence == Evidence.BOXES]


def _trains(reading: Reading) -> bool:
    return not reading.entries or any(entry.part in (None, "train") for entry in reading.labelled)


def _strength(reading: Reading) -> tuple[int, ...]:
    """Of boxes that were converted and are there twice, the most are read, and then those with the most splits."""
    boxed = [entry for entry in reading.entries if entry.boxes]
    counts = {entry.path: len(entry.boxes) for entry in boxed}
    return reading.evidence, not reading.problem, sum(counts.values()), len({entry.part or "train" for entry in boxed})


def _explains(best: Reading, other: Reading) -> bool:
    """Whether `best` labels the other's images too, in the splits that it reaches."""
    boxes = Counter({entry.path: len(set(entry.boxes)) for entry in best.labelled})
    if other.evidence == Evidence.BOXES and not other.problem:
        return all(len(set(entry.boxes)) <= boxes[entry.path] for entry in other.entries)
    parts = {None, "train", *(entry.part for entry in best.labelled)}
    covered = [entry.path in boxes for entry in other.labelled if entry.part in parts]
    return sum(covered) >= NEARLY_ALL * len(covered)


def _attempt(read: BoxReader, index: FileIndex, files: list[Path]) -> Reading | None:
    try:
        return read(index, files)
    except UserError as error:
        return _faulty(index, Evidence.BOXES, error)


def _faulty(index: FileIndex, evidence: Evidence, error: UserError) -> Reading:
    """Labels with a fault in them are still evidence."""
    entries = [Entry(path, part=index.part(path)) for path in index.files]
    return Reading(f"a file that can't be read ({error})", evidence, index.root, entries, problem=str(error))


def _may_hold_labels(path: Path) -> bool:
    ours = path.suffix.lower() == ".csv" and start_of(path).startswith(PREDICTION_HEADERS)
    return not (ours or NO_LABELS.fullmatch(path.stem)) and path.is_file()


def _listed(root: Path, folders: list[Path]) -> tuple[list[Path], list[Path], list[str]]:
    """The images and the other files, outside folders that only repeat another, and a note for each of those."""
    files = list(tracked("Listing files", (path for each in folders for path in files_under(each)), None, "file"))
    if not (images := list(filter(is_image, files))):
        raise UserError(f"{root} has no images. Put each class's images in a folder of its own.")
    others, copies = sorted(set(files) - set(images)), paths.repeated_folders(images, root)
    images, others = ([p for p in own if not any(map(p.is_relative_to, copies))] for own in (images, others))
    notes = [f"{name_under(root, copy)}/ repeats other folders file for file, and is left out." for copy in copies]
    return images, others, notes


def read_file(path: Path, hints: Hints) -> Dataset:
    """A list, a COCO file or a YOLO YAML file as DATA. The user has chosen it, so it has no rival."""
    home, suffix, options = path.parent, path.suffix.lower(), hints.options
    # A file in a folder such as `annotations` has its images beside that.
    root = home.parent if is_generic(home.name) or home.name.lower() in ("annotation", "label", "meta") else home
    if suffix in YAML_SUFFIXES:
        if not (description := read_description(path)):
            raise UserError(f"{path} is no YOLO data file: it has no `names`. A file of settings goes after --config.")
        root = Path(os.path.commonpath(folders := description.folders()))
        images, others, notes = _listed(root, folders)
        notes += [f"{path.name} leads to {folder}." for folder in folders if not folder.is_relative_to(home)]
        index = FileIndex(root, lambda: _without_masks(root, images))
        files = [path, *(other for other in others if other.suffix.lower() not in YAML_SUFFIXES)]
        reading = read_yolo(index, files, chosen=True)
    else:
        beside = [each for each in paths.visible(root) if root != home and each.is_dir() and is_generic(each.name)]
        folders, notes = [root] if suffix == ".json" else sorted({home, *beside}), []
        # A list of whole paths never needs this listing.
        nearby = (file for folder in folders for file in files_under(folder) if is_image(file))
        index = FileIndex(root, lambda: _without_masks(root, list(nearby)))
        read = read_coco if suffix == ".json" else partial(read_box_tables, options=options)
        reading = None if hints.wants_boxes is False else read(index, [path])
        if not reading and suffix != ".json":
            return label_dataset(read_list(path, index, hints), path.resolve(), options)
        if reading and len({entry.part for entry in reading.entries}) == 1:
            # The user chose these images, whatever split they were meant for.
            reading.entries = [replace(entry, part=None) for entry in reading.entries]
    if not reading:
        raise UserError(f"{path} gives no {'classes' if hints.wants_boxes is False else 'boxes'}. {READABLE}")
    reading.notes += notes
    return box_dataset(reading, index.files, path.resolve(), options)


def _without_masks(root: Path, images: list[Path]) -> list[Path]:
    masks = _read_masks(root, images)
    return [path for path in images if not (masks and path in masks.files)]


# Labels that nothing here trains on are found too, so that none is passed over.


def _read_masks(root: Path, images: list[Path]) -> Reading | None:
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
    for folder, files in by_folder.items():
        tokens = [re.findall(r"[^\W_]+", path.stem.lower()) for path in files]
        counts = Counter(token for own in tokens for token in set(own) if not token[0].isdigit())
        common = {token for token, count in counts.items() if count > max(2, len(files) / 10)}
        for path, own in zip(files, tokens, strict=True):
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


def _read_other_formats(index: FileIndex, files: list[Path]) -> Reading | None:
    """Files that no reader explains, and that are named after many of the images or name many of them."""
    about = {path: _images_of(path, index) for path in files if path.suffix.lower() in LABEL_SUFFIXES}
    images = {image for own in about.values() for image in own}
    # Only the start of a file is searched.
    if len(images) < max(SAMPLES, min(len(index.files) / 10, 100)):
        return None
    example = name_under(index.root, max(about, key=lambda path: len(about[path])))
    problem = f"{example} in {index.root} seems to hold labels, in a form that can't be read. {READABLE}"
    entries = list(map(Entry, images))
    return Reading(f"the labels in {example}", Evidence.UNSUPPORTED, index.root, entries, problem=problem)


def _images_of(path: Path, index: FileIndex) -> set[Path]:
    if namesakes := index.candidates(name_under(index.root, path.with_suffix("")))[0]:
        return set(namesakes[:1])
    text = start_of(path, SEARCHED_BYTES)
    # A workbook is a zip file.
    with suppress(zipfile.BadZipFile, OSError, RuntimeError), zipfile.ZipFile(path) as book:
        cells = {"xl/sharedStrings.xml", "xl/worksheets/sheet1.xml", "content.xml"}.intersection(book.namelist())
        text = b" ".join(book.open(name).read(SEARCHED_BYTES) for name in cells)
    written = set(re.findall(r"[^\s\"'<>,;=][^\t\r\n\"'<>,;=]{0,254}", text.decode(errors="replace")))
    named = filter(paths.is_file_name, (name for each in written for name in {each, each.split()[0]}))
    return {image for name in named for image in index.candidates(name)[0][:1]}
