"""Annotations of any format as a data set, with whatever had to be mended or left out named."""

from collections import Counter
from dataclasses import replace

import numpy as np

from keras_resnet.config.data import DataOptions
from keras_resnet.data.boxes import Boxes
from keras_resnet.data.class_names import as_text, match_name
from keras_resnet.data.dataset import PARTS, Dataset
from keras_resnet.data.labels import as_labels
from keras_resnet.data.readers.boxes.annotations import Annotation, Box, Reading
from keras_resnet.data.readers.boxes.fitting import SLACK, Fit, fitted
from keras_resnet.data.readers.boxes.pictures import Pictures, plain
from keras_resnet.data.readers.groups import grouped_by_folders
from keras_resnet.data.readers.photos import ImageEntry, from_listing
from keras_resnet.errors import UserError

EXAMPLES = 3


def assembled(reading: Reading, pictures: Pictures, source: str, options: DataOptions, notes: list[str]) -> Dataset:
    annotations = _one_for_each_image(reading)
    if not annotations:
        example = "".join(f" For example, {name}: {why}." for name, why in list(reading.left_out.items())[:1])
        raise UserError(f"The {reading.format} annotations in {source} match none of its images.{example}")
    _name_unannotated(reading, pictures)
    notes = [*notes, f"The labels are boxes, in {reading.format} format."]
    entries = [ImageEntry(each.image, name, (), each.part) for (_, name), each in annotations.items()]
    data = from_listing(grouped_by_folders(entries, reading.root, options, notes), source, reading.left_out, ())

    # The sizes follow the entries, which are in the order of the splits.
    keys = [(part, name) for part, split in data.splits.items() for name in split.names]
    sizes = {key: (height, width) for key, (height, width) in zip(keys, data.sizes.tolist(), strict=True)}
    fits = zip(keys, fitted([annotations[key] for key in keys], list(sizes.values())), strict=True)
    placed = {key: _on_picture(annotations[key], fit, sizes[key], reading) for key, fit in fits}
    kept = {key: boxes for key, boxes in placed.items() if boxes is not None}
    spelling = _spellings([box.name for boxes in kept.values() for box in boxes], notes)
    if not (class_names := tuple(sorted(set(spelling.values())))):
        reasons = [*_sentences(reading), *(f"{name}: {why}." for name, why in reading.left_out.items())]
        raise UserError(" ".join([f"{source} has no usable box.", *reasons[:1]]))
    position = {written: class_names.index(name) for written, name in spelling.items()}
    written = reading.declared | {box.name for each in annotations.values() for box in each.boxes}
    if lost := sorted(name for name in written if not match_name(name, class_names)):
        reading.remarks["Classes without a usable box are left out"] += map(repr, lost)

    splits = {}
    for part, whole in data.splits.items():
        split = whole.take(np.array([(part, name) in kept for name in whole.names]))
        labels = (_as_boxes(kept[part, name], position, sizes[part, name]) for name in split.names)
        splits[part] = replace(split, labels=as_labels(labels))
    return replace(
        data.with_splits(**splits),
        class_names=class_names,
        task="detect",
        sizes=np.array([sizes[key] for key in kept]),
        notes=(*notes, *_sentences(reading)),
    )


def _one_for_each_image(reading: Reading) -> dict[tuple[str, str], Annotation]:
    """By split and name, in that order."""
    found: dict[tuple[str, str], Annotation] = {}
    placed = {each.image for each in reading.annotations if each.part}
    # A file of all images may lie beside those of the splits.
    for each in (each for each in reading.annotations if each.part or each.image not in placed):
        first = found.setdefault((each.part or "train", reading.name(each.image)), each)
        if sorted(first.boxes) != sorted(each.boxes):
            raise UserError(
                f"Two {reading.format} annotations give {each.image} different boxes. Keep one of them"
                + ", or give one file as DATA" * (reading.format == "COCO")
                + "."
            )
    return dict(sorted(found.items(), key=lambda item: (PARTS.index(item[0][0]), item[0][1])))


def _name_unannotated(reading: Reading, pictures: Pictures) -> None:
    """Nobody may have looked at these, so they can't count as background. A folder of them goes under its own name."""
    used = {each.image for each in reading.annotations}
    folders = {path.parent for path in used} | {reading.root}
    rest = [path for path in pictures.images if path not in used and reading.name(path) not in reading.left_out]
    counts = Counter(path.parent for path in rest)
    for path in rest:
        if path.parent in folders or counts[path.parent] == 1:
            reading.left_out[reading.name(path)] = "has no annotation"
        else:
            reading.left_out[f"{reading.name(path.parent)}/"] = f"{counts[path.parent]} images without annotations"


def _on_picture(annotation: Annotation, fit: Fit, size: tuple[int, int], reading: Reading) -> list[Box] | None:
    """The boxes in pixels, inside the picture. None where the image is left out."""
    name = reading.name(annotation.image)
    corners, remark = fit
    if corners is None:
        reading.left_out[name] = str(remark)
        return None
    if remark:
        reading.remarks[remark].append(name)
    inside, boxes = corners.clip(0, np.tile(size[::-1], 2)), []
    for box, own, clipped in zip(annotation.boxes, corners.tolist(), inside.tolist(), strict=True):
        if not _has_area(own):
            reading.remarks["Boxes with no area are left out"].append(f"{box.name!r} in {name}")
        elif not _has_area(clipped):
            reading.remarks["Boxes outside their picture are left out"].append(f"{box.name!r} in {name}")
        else:
            if max(abs(one - other) for one, other in zip(own, clipped, strict=True)) >= SLACK / 2:
                reading.remarks["Boxes that reach past their picture are clipped"].append(f"{box.name!r} in {name}")
            boxes.append(box._replace(corners=tuple(clipped)))
    if annotation.boxes and not boxes:
        # It shows objects, so it is no background.
        reading.left_out[name] = "none of its boxes is usable"
        return None
    return boxes


def _has_area(corners: list[float]) -> bool:
    return corners[2] > corners[0] and corners[3] > corners[1]


def _spellings(names: list[str], notes: list[str]) -> dict[str, str]:
    """Names that differ only in case are one class, under the commonest, unless they are single letters."""
    usual: dict[str, str] = {}
    counts = Counter(names)
    spelling = {
        name: usual.setdefault(plain(name) if len(as_text(name)) > 1 else as_text(name), as_text(name))
        for name in sorted(counts, key=lambda name: (-counts[name], name))
    }
    notes += [f"The class {name!r} is read as {own!r}." for name, own in spelling.items() if as_text(name) != own]
    return spelling


def _as_boxes(boxes: list[Box], position: dict[str, int], size: tuple[int, int]) -> Boxes:
    classes, marks = [position[box.name] for box in boxes], np.array([box.mark for box in boxes], int)
    return Boxes.from_pixels([box.corners for box in boxes], classes, size, marks=marks)


def _sentences(reading: Reading) -> list[str]:
    return [
        f"{remark} ({len(names):,}): {', '.join(names[:EXAMPLES])}"
        + f" and {len(names) - EXAMPLES:,} more" * (len(names) > EXAMPLES)
        + "."
        for remark, names in reading.remarks.items()
    ]
