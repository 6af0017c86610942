"""Which format a folder's boxes are in, and whether they or its classes are the labels."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from keras_resnet.config.data import DataOptions
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers.boxes.annotations import Reading
from keras_resnet.data.readers.boxes.assembling import assembled
from keras_resnet.data.readers.boxes.coco import read_coco
from keras_resnet.data.readers.boxes.pictures import Pictures, is_derived, plain
from keras_resnet.data.readers.boxes.voc import read_voc
from keras_resnet.data.readers.boxes.yolo import read_yolo
from keras_resnet.data.readers.columns import named_columns
from keras_resnet.data.readers.names import is_container, split_of
from keras_resnet.errors import UserError

READERS = (read_voc, read_coco, read_yolo)
# Classes in file names give way to boxes that this share of the images have, if this share show several classes.
NEARLY_ALL, MIXED_SHARE = 0.9, 0.1


class Unlabelled(UserError):
    """Nothing gives the images classes, so boxes have no rival."""


def boxes_or_classes(
    pictures: Pictures,
    others: list[Path],
    options: DataOptions,
    known: Sequence[str],
    notes: list[str],
    read_classes: Callable[[], Dataset],
) -> Dataset:
    """`known` holds the classes of a model that the data is meant for."""
    if options.boxes is False or (not options.boxes and (options.class_level or named_columns(options))):
        return read_classes()
    reading, failure = None, None
    try:
        reading = _best_reading(pictures, others, notes)
    except UserError as error:
        failure = error
    if not (reading or failure):
        if options.boxes:
            raise UserError(f"{pictures.root} has no boxes in Pascal VOC, COCO or YOLO format.")
        return read_classes()

    try:
        classes = None if options.boxes else read_classes()
    except UserError as error:
        if reading and not isinstance(error, Unlabelled) and _is_partial(reading, pictures):
            raise UserError(f"{error} To use the {reading.format} boxes that some images have, give --boxes.") from None
        classes = None
    if classes and _are_the_labels(classes, reading, known):
        remark = f"Annotations of boxes are ignored. {failure}"
        if reading:
            remark = f"The {reading.format} boxes here are ignored, since the images have classes. --boxes uses them."
        return replace(classes, notes=(*classes.notes, remark))
    if reading is None:
        raise failure or AssertionError
    if classes and _real_classes(classes):
        notes = [*notes, f"The images could also have classes, such as {classes.class_names[0]!r}: give --no-boxes."]
    return assembled(reading, pictures, str(pictures.root.resolve()), options, notes)


def _best_reading(pictures: Pictures, others: list[Path], notes: list[str]) -> Reading | None:
    """Where the boxes were converted and are there twice, the format with the most images, and then splits, is read."""
    readings, failures = list[Reading](), list[UserError]()
    for read in READERS if others else ():
        try:
            readings += filter(None, [read(pictures, others)])
        except UserError as error:
            failures.append(error)
    best = max(readings, key=_extent, default=None)
    if failures and (best is None or _extent(best)[0] < len(pictures.images) / 2):
        raise failures[0]
    notes += [f"Annotations in another format are ignored. {error}" for error in failures]
    notes += [
        f"The {other.format} annotations are ignored. A COCO or YAML file as DATA chooses its format."
        for other in readings
        if other is not best
    ]
    return best


def _extent(reading: Reading) -> tuple[int, int]:
    with_boxes = [each for each in reading.annotations if each.boxes]
    return len({each.image for each in with_boxes}), len({each.part or "train" for each in with_boxes})


def _are_the_labels(classes: Dataset, reading: Reading | None, known: Sequence[str]) -> bool:
    in_file_names = _are_in_file_names(classes)
    if not in_file_names and set(map(plain, classes.class_names)) <= set(map(plain, known)):
        return True
    boxed = {box.name for each in reading.annotations for box in each.boxes} if reading else set()
    if (lead := _likeness(classes.class_names, known) - _likeness(boxed, known)) and (reading or lead < 0):
        return lead > 0
    if not (lead or _real_classes(classes)):
        return False
    if reading is None or not in_file_names:
        return True
    mixed = sum(len({box.name for box in each.boxes}) > 1 for each in reading.annotations)
    count = sum(map(len, classes.splits.values()))
    return len(reading.annotations) < NEARLY_ALL * count or not (reading.described or mixed > MIXED_SHARE * count)


def _likeness(names: Collection[str], known: Sequence[str]) -> float:
    own, other = set(map(plain, names)), set(map(plain, known))
    return len(own & other) / max(1, len(own | other))


def _real_classes(data: Dataset) -> bool:
    return sum(map(_may_be_class, data.class_names)) > 1


def _is_partial(reading: Reading, pictures: Pictures) -> bool:
    """Whether too few images have boxes for those to settle a folder whose classes are unclear."""
    folders = {each.image.parent for each in reading.annotations}
    photos = sum(path.parent in folders or _may_be_class(path.parent.name) for path in pictures.images)
    return not reading.described and len(reading.annotations) < NEARLY_ALL * photos


def _may_be_class(name: str) -> bool:
    """`JPEGImages`, `SegmentationClass`, `VOC2007` and `obj_train_data` are parts of a layout."""
    layout = re.fullmatch(r"voc\d*|obj(_\w+_data)?|.*_images", plain(name))
    return not (layout or is_container(name) or split_of(name) or (is_derived(name) and plain(name) != "mask"))


def _are_in_file_names(data: Dataset) -> bool:
    rows = (
        (data.class_names[label], PurePosixPath(name))
        for split in data.splits.values()
        for name, labels in zip(split.names, split.labels, strict=True)
        for label in labels
    )
    return all(plain(label) in plain(path.stem) and label not in path.parts for label, path in rows)
