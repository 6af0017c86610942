"""The one place that decides what a folder's labels are. Readers only give evidence."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.console import tracked
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers.boxes.assembling import box_dataset
from keras_resnet.data.readers.boxes.coco import read_coco
from keras_resnet.data.readers.boxes.csv_rows import read_box_tables
from keras_resnet.data.readers.boxes.labelme import read_labelme
from keras_resnet.data.readers.boxes.voc import read_voc
from keras_resnet.data.readers.boxes.yolo import read_yolo
from keras_resnet.data.readers.boxes.yolo_yaml import YAML_SUFFIXES, read_description
from keras_resnet.data.readers.folders import read_paths
from keras_resnet.data.readers.index import FileIndex
from keras_resnet.data.readers.lists import read_list, read_lists
from keras_resnet.data.readers.names import is_generic
from keras_resnet.data.readers.photos import photo_dataset
from keras_resnet.data.readers.reading import Entry, Evidence, Reading
from keras_resnet.data.readers.unsupported import READABLE, read_masks, read_other_formats
from keras_resnet.data.readers.walking import files_under, is_image, name_under, repeated_folders, start_of, visible
from keras_resnet.errors import UserError
from keras_resnet.files import PREDICTION_COLUMNS

BoxReader = Callable[[FileIndex, list[Path], DataOptions], Reading | None]
BOX_READERS: tuple[BoxReader, ...] = (read_voc, read_coco, read_yolo, read_labelme, read_box_tables)
FLAGS = {True: "--task detect", False: "--task classify"}
# Labels cover a weaker reading's images if they are on this share of them.
NEARLY_ALL = 0.9
# Files that name the images, and hold no labels.
NO_LABELS = re.compile(r"(licen[cs]e|readme)(\..*)?|credits|attributions?|.*(submission|predictions)", re.IGNORECASE)


def read_folder(root: Path, options: DataOptions, classes: Sequence[str] = (), task: str | None = None) -> Dataset:
    """`classes` and `task` are those of a model that the data is meant for. They settle what `options` leave open."""
    images, others, notes = _listed(root, [root])
    masks = read_masks(root, images)
    photos = [path for path in images if not (masks and path in masks.files)]
    index, wants_boxes = FileIndex(root, lambda: photos), options.wants_boxes(task)
    files = [path for path in others if _may_hold_labels(path)]

    readers = (read_box_tables,) if options.label_columns else BOX_READERS
    readings = [found for read in readers if files and (found := _attempt(read, index, files, options))]
    explained = {path for each in readings for path in each.files}
    # A table of boxes is no list of classes, unless classes are wanted or it only labels a held-out split.
    taken = explained if any(map(_trains, readings)) and wants_boxes is not False else set()
    labels = read_paths(root, photos, options, classes)
    try:
        read_lists(index, [path for path in files if path not in taken], labels, options, classes)
    except UserError as error:
        labels = _faulty(index, Evidence.LIST, error)
    # One class alone is no rival to other labels.
    if labels.problem or (labels.labelled and (len(labels.classes) != 1 or not (readings or masks))):
        readings.append(labels)
    readings += filter(None, [masks, read_other_formats(index, sorted(set(files) - explained - labels.files))])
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
    return photo_dataset(chosen, (root if chosen.files else chosen.root).resolve(), options)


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


def _attempt(read: BoxReader, index: FileIndex, files: list[Path], options: DataOptions) -> Reading | None:
    try:
        return read(index, files, options)
    except UserError as error:
        return _faulty(index, Evidence.BOXES, error)


def _faulty(index: FileIndex, evidence: Evidence, error: UserError) -> Reading:
    """Labels with a fault in them are still evidence."""
    entries = [Entry(path, part=index.part(path)) for path in index.files]
    return Reading(f"a file that can't be read ({error})", evidence, index.root, entries, problem=str(error))


def _may_hold_labels(path: Path) -> bool:
    ours = path.suffix.lower() == ".csv" and start_of(path).startswith(",".join(PREDICTION_COLUMNS[:5]).encode())
    return not (ours or NO_LABELS.fullmatch(path.stem)) and path.is_file()


def _listed(root: Path, folders: list[Path]) -> tuple[list[Path], list[Path], list[str]]:
    """The images and the other files, outside folders that only repeat another, and a note for each of those."""
    files = list(tracked("Listing files", (path for each in folders for path in files_under(each)), None, "file"))
    if not (images := list(filter(is_image, files))):
        raise UserError(f"{root} has no images. Put each class's images in a folder of its own.")
    others, copies = sorted(set(files) - set(images)), repeated_folders(images, root)
    images, others = ([p for p in paths if not any(map(p.is_relative_to, copies))] for paths in (images, others))
    notes = [f"{name_under(root, copy)}/ repeats other folders file for file, and is left out." for copy in copies]
    return images, others, notes


def read_file(path: Path, options: DataOptions, classes: Sequence[str] = (), task: str | None = None) -> Dataset:
    """A list, a COCO file or a YOLO YAML file as DATA. The user has chosen it, so it has no rival."""
    home, suffix = path.parent, path.suffix.lower()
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
        reading = read_yolo(index, files, options, chosen=True)
    else:
        beside = [each for each in visible(root) if root != home and each.is_dir() and is_generic(each.name)]
        folders, notes = [root] if suffix == ".json" else sorted({home, *beside}), []
        # A list of whole paths never needs this listing.
        nearby = (file for folder in folders for file in files_under(folder) if is_image(file))
        index = FileIndex(root, lambda: _without_masks(root, list(nearby)))
        read = read_coco if suffix == ".json" else read_box_tables
        reading = None if options.wants_boxes(task) is False else read(index, [path], options)
        if not reading and suffix != ".json":
            return photo_dataset(read_list(path, index, options, classes), path.resolve(), options)
        if reading and len({entry.part for entry in reading.entries}) == 1:
            # The user chose these images, whatever split they were meant for.
            reading.entries = [replace(entry, part=None) for entry in reading.entries]
    if not reading:
        raise UserError(f"{path} gives no {'classes' if options.wants_boxes(task) is False else 'boxes'}. {READABLE}")
    reading.notes += notes
    return box_dataset(reading, index.files, path.resolve(), options)


def _without_masks(root: Path, images: list[Path]) -> list[Path]:
    masks = read_masks(root, images)
    return [path for path in images if not (masks and path in masks.files)]
