"""Annotations of any format as a data set, with whatever had to be mended or left out named."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_resnet.config.data import DataOptions
from keras_resnet.data.dataset import PARTS, Dataset
from keras_resnet.data.readers.boxes.fitting import SLACK, Fit, fitted
from keras_resnet.data.readers.label_cells import spellings
from keras_resnet.data.readers.names import folded
from keras_resnet.data.readers.photos import photo_dataset
from keras_resnet.data.readers.reading import Box, Entry, Reading
from keras_resnet.data.targets import MAX_BOXES, Boxes, as_targets
from keras_resnet.errors import UserError

EXAMPLES = 3


def box_dataset(reading: Reading, images: Sequence[Path], source: Path, options: DataOptions) -> Dataset:
    annotations = _one_for_each_image(reading)
    if not annotations:
        example = "".join(f" For example, {name}: {why}." for name, why in list(reading.left_out.items())[:1])
        raise UserError(f"The {reading.what} match none of its images.{example}")
    # Nobody may have looked at the other images, so they can't count as background.
    annotated = {entry.path for entry in reading.entries}
    reading.entries = [*annotations.values(), *(Entry(path, None) for path in images if path not in annotated)]
    data = photo_dataset(reading, source, options)

    # The sizes follow the entries, which are in the order of the splits.
    keys = [(part, name) for part, split in data.splits.items() for name in split.names]
    sizes = {key: (height, width) for key, (height, width) in zip(keys, data.sizes.tolist(), strict=True)}
    fits = zip(keys, fitted([annotations[key] for key in keys], list(sizes.values())), strict=True)
    placed = {key: _on_picture(annotations[key], fit, sizes[key], reading) for key, fit in fits}
    kept = {key: boxes for key, boxes in placed.items() if boxes is not None}
    spelling = spellings(sorted(box.name for boxes in kept.values() for box in boxes))
    notes = [f"The class {name!r} is read as {own!r}." for name, own in spelling.items() if name != own]
    if not (class_names := tuple(sorted(set(spelling.values())))):
        reasons = [*_sentences(reading), *(f"{name}: {why}." for name, why in reading.left_out.items())]
        raise UserError(" ".join([f"{source} has no usable box.", *reasons[:1]]))
    position = {written: class_names.index(name) for written, name in spelling.items()}
    written, used = {*reading.declared, *(b.name for e in reading.entries for b in e.boxes)}, set(map(folded, spelling))
    if lost := sorted(name for name in written if folded(name) not in used):
        reading.remarks["Classes without a usable box are left out"] += map(repr, lost)

    splits = {}
    for part, whole in data.splits.items():
        split = whole.take(np.array([(part, name) in kept for name in whole.names]))
        labels = (_as_boxes(kept[part, name], position, sizes[part, name]) for name in split.names)
        splits[part] = replace(split, labels=as_targets(labels))
    return replace(
        data.with_splits(**splits),
        class_names=class_names,
        task="detect",
        sizes=np.array([sizes[key] for key in kept]),
        notes=(*data.notes, *notes, *_sentences(reading)),
    )


def _one_for_each_image(reading: Reading) -> dict[tuple[str, str], Entry]:
    """By split and name, in that order."""
    found: dict[tuple[str, str], Entry] = {}
    placed = {each.path for each in reading.entries if each.part}
    # A file of all images may lie beside those of the splits.
    for each in (each for each in reading.entries if each.part or each.path not in placed):
        name, boxes = reading.name(each.path), tuple(dict.fromkeys(each.boxes))
        if len(boxes) < len(each.boxes):
            reading.remarks["Boxes that are written twice count once"].append(name)
        if len(boxes) > MAX_BOXES:
            raise UserError(
                f"{each.path} has {len(boxes):,} boxes. The limit is {MAX_BOXES} an image: "
                "cut it into tiles, or take it out."
            )
        if set(found.setdefault((each.part or "train", name), replace(each, boxes=boxes)).boxes) != set(boxes):
            raise UserError(f"The {reading.what} give {name} two sets of boxes. Keep one, or give its file as DATA.")
    return dict(sorted(found.items(), key=lambda item: (PARTS.index(item[0][0]), item[0][1])))


def _on_picture(annotation: Entry, fit: Fit, size: tuple[int, int], reading: Reading) -> list[Box] | None:
    """The boxes in pixels, inside the picture. None where the image is left out."""
    name = reading.name(annotation.path)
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
