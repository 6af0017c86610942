"""What the readers of boxes share: reading files and numbers, and putting boxes on the picture as it really is."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.config.data import DataOptions
from keras_resnet.data.dataset import PARTS, Dataset
from keras_resnet.data.decoding import turns
from keras_resnet.data.readers.columns import spellings
from keras_resnet.data.readers.paths import FileIndex, Mention, folded, name_under
from keras_resnet.data.readers.reading import (
    Box,
    Entry,
    Evidence,
    Photo,
    Reading,
    checked_photos,
    photo_dataset,
    usable_entries,
)
from keras_resnet.data.targets import MAX_BOXES, Boxes
from keras_resnet.errors import UserError
from keras_resnet.left_out import some_of

MISSING = "its image is missing"
# Of a file about one image, and of one about a whole split. COCO's largest has 470 MB.
MAX_IMAGE_FILE, MAX_SPLIT_FILE = 5 * 10**6, 10**9
# Rounding may put a corner this many pixels past the edge, or a resized side this far from its aspect.
SLACK = 1
# A stated size is wrong for all pictures of one size if this share of them have boxes that fit only the picture.
TELLING_SHARE = 0.1

Corners = tuple[float, ...]


def box_reading(kind: str, root: Path, files: Sequence[Path]) -> Reading:
    more = f" and {len(files) - 1:,} more file{'s' * (len(files) > 2)}" if len(files) > 1 else ""
    what = f"{kind} boxes in {name_under(root, min(files))}{more}".strip()
    return Reading(what, Evidence.BOXES, root, files=set(files), task="detect")


def mentioned_images(
    reading: Reading, index: FileIndex, mentions: list[Mention], *, ids: bool = False
) -> dict[int, Path]:
    """The image of each mention, by its position. Those that are missing are left out by name."""
    found = index.find(mentions, ids=ids)
    missing = (each for each, image in zip(mentions, found, strict=True) if not image)
    reading.left_out |= {f"{each.written} in {reading.name(each.source)}": MISSING for each in missing}
    return {row: image for row, image in enumerate(found) if image}


def content(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise UserError(f"{path} has {size / 1e6:,.1f} MB. The limit for such a file is {limit // 10**6:,} MB.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None


def lines_of(path: Path, limit: int) -> list[str]:
    try:
        return [line.strip() for line in content(path, limit).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as that.") from None


def json_of(path: Path) -> Any:
    try:
        return json.loads(content(path, MAX_SPLIT_FILE))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def enclosing(points: Sequence[float]) -> Corners:
    """The box around an outline, which is x, y, x, y and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def centred(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def rotated(corners: Corners, degrees: float) -> Corners:
    """The box around one that was turned about its centre."""
    if not degrees % 180:
        return corners
    left, top, right, bottom = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = right - left, bottom - top
    return centred((left + right) / 2, (top + bottom) / 2, width * cos + height * sin, width * sin + height * cos)


def number(value: Any, where: str) -> float:
    try:
        if math.isfinite(found := float(value)):
            return found
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{where} should be a number, and is {'missing' if value is None else repr(value)[:40]}.")


def is_set(flag: Any) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    """Tools write 0, or nothing, for a size that they don't know."""
    try:
        size = number(height, "height"), number(width, "width")
    except UserError:
        return None
    return size if min(size) > 0 else None


def box_dataset(reading: Reading, images: Sequence[Path], source: Path, options: DataOptions) -> Dataset:
    """Annotations of any format as a data set, with whatever had to be mended or left out named."""
    if not (annotations := _one_for_each_image(reading)):
        example = "".join(f" For example, {name}: {why}." for name, why in list(reading.left_out.items())[:1])
        raise UserError(f"The {reading.what} match none of its images.{example}")
    # Nobody may have looked at the other images, so they can't count as background.
    annotated = {entry.path for entry in reading.entries}
    reading.entries = [*annotations, *(Entry(path, None) for path in images if path not in annotated)]
    kept = _fitted(checked_photos(usable_entries(reading, options), reading, source), reading)

    spelling = spellings(sorted(box.name for _, boxes in kept for box in boxes))
    if not (class_names := sorted(set(spelling.values()))):
        reasons = [*_sentences(reading), *(f"{name}: {why}." for name, why in reading.left_out.items())]
        raise UserError(" ".join([f"{source} has no usable box.", *reasons[:1]]))
    written, used = {*reading.declared, *(b.name for e in annotations for b in e.boxes)}, set(map(folded, spelling))
    if lost := sorted(name for name in written if folded(name) not in used):
        reading.remarks["Classes without a usable box are left out"] += map(repr, lost)
    reading.notes += [f"The class {name!r} is read as {own!r}." for name, own in spelling.items() if name != own]
    reading.notes += _sentences(reading)

    position, targets = {name: class_names.index(own) for name, own in spelling.items()}, []
    for photo, boxes in kept:
        classes, marks = [position[box.name] for box in boxes], np.array([box.mark for box in boxes], int)
        targets.append(Boxes.from_pixels([box.corners for box in boxes], classes, photo.size, marks=marks))
    return photo_dataset(reading, source, [photo for photo, _ in kept], targets, class_names)


def _sentences(reading: Reading) -> list[str]:
    return [f"{remark} ({len(names):,}): {some_of(names)}." for remark, names in reading.remarks.items()]


def _one_for_each_image(reading: Reading) -> list[Entry]:
    """Sorted by split and name."""
    found: dict[tuple[int, str], Entry] = {}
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
        key = PARTS.index(each.part or "train"), name
        if set(found.setdefault(key, replace(each, boxes=boxes)).boxes) != set(boxes):
            raise UserError(f"The {reading.what} give {name} two sets of boxes. Keep one, or give its file as DATA.")
    return [found[key] for key in sorted(found)]


def _fitted(photos: list[Photo], reading: Reading) -> list[tuple[Photo, list[Box]]]:
    """The usable photos, with their boxes in upright pixels.

    One tool wrote all the boxes, so the images that show what it did settle those that don't.
    """
    total = Counter((each.entry.size, each.size) for each in photos if each.entry.boxes)
    telling = Counter((each.entry.size, each.size) for each in photos if _fits_only_the_picture(each))
    wrong = {sizes for sizes, count in telling.items() if count >= TELLING_SHARE * total[sizes]}
    turned = [e for e in photos if turns(e.orientation)[0] and e.entry.size and e.size[0] != e.size[1]]
    ignores_exif = bool(turned) and all(_is_swapped(e) and (e.entry.size, e.size) not in wrong for e in turned)
    kept: list[tuple[Photo, list[Box]]] = []
    for photo in photos:
        name, is_wrong = photo.entry.name, (photo.entry.size, photo.size) in wrong
        if not photo.entry.boxes:
            kept.append((photo, []))
        elif _is_swapped(photo) and not (is_wrong or turns(photo.orientation)[0]):
            reason = "its stated width and height are swapped, and no EXIF orientation says how it was turned"
            reading.left_out[name] = reason
        else:
            corners, remark = _upright_corners(photo, is_wrong=is_wrong, ignores_exif=ignores_exif)
            if remark:
                reading.remarks[remark].append(name)
            if boxes := _clipped(photo, corners, reading):
                kept.append((photo, boxes))
            else:
                # It shows objects, so it is no background.
                reading.left_out[name] = "none of its boxes is usable"
    return kept


def _upright_corners(photo: Photo, *, is_wrong: bool, ignores_exif: bool) -> tuple[np.ndarray, str | None]:
    """The corners in the upright picture's pixels, and a remark on how they were found."""
    corners, size, stated = np.array([box.corners for box in photo.entry.boxes], float), photo.size, photo.entry.size
    if is_wrong:
        return corners, "The stated size is ignored, since boxes fit only the picture's own"
    whole, (transposed, *mirrored) = np.tile(size[::-1], 2), turns(photo.orientation)
    fractions = corners if photo.entry.fractions else corners / np.tile((stated or size)[::-1], 2)
    if _is_swapped(photo) or (ignores_exif and (transposed or any(mirrored))):
        points = fractions.reshape(-1, 2, 2)[..., :: -1 if transposed else 1]
        turned = np.sort(np.where(mirrored, 1 - points, points), 1).reshape(-1, 4)
        # A box whose corners are in the wrong order stays one without area.
        turned[(corners[:, 2:] <= corners[:, :2]).any(1)] = 0
        return turned * whole, "Boxes drawn before the EXIF orientation was applied are turned with the picture"
    if stated not in (None, size):
        return fractions * whole, "Boxes are scaled from the stated size to the picture's own"
    unproven = (stated is None or size[0] == size[1]) if transposed else any(mirrored)
    remark = "Boxes are taken as drawn after the EXIF orientation was applied" if unproven else None
    return corners * whole if photo.entry.fractions else corners, remark


def _clipped(photo: Photo, corners: np.ndarray, reading: Reading) -> list[Box]:
    inside, boxes = corners.clip(0, np.tile(photo.size[::-1], 2)), []
    for box, own, clipped in zip(photo.entry.boxes, corners.tolist(), inside.tolist(), strict=True):
        where = f"{box.name!r} in {photo.entry.name}"
        if own[2] <= own[0] or own[3] <= own[1]:
            reading.remarks["Boxes with no area are left out"].append(where)
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            reading.remarks["Boxes outside their picture are left out"].append(where)
        else:
            if max(abs(one - other) for one, other in zip(own, clipped, strict=True)) >= SLACK / 2:
                reading.remarks["Boxes that reach past their picture are clipped"].append(where)
            boxes.append(box._replace(corners=tuple(clipped)))
    return boxes


def _fits_only_the_picture(photo: Photo) -> bool:
    if photo.entry.size in (None, photo.size) or not photo.entry.boxes:
        return False
    reach = np.max([box.corners[:1:-1] for box in photo.entry.boxes], 0) - SLACK
    return bool((reach > photo.entry.size).any() and (reach <= photo.size).all())


def _is_swapped(photo: Photo) -> bool:
    """Whether the stated height and width are the picture's width and height, at any scale."""
    stated, size = photo.entry.size, photo.size
    if stated is None or stated == size:
        return False
    return stated[::-1] == size or (_same_aspect(stated[::-1], size) and not _same_aspect(stated, size))


def _same_aspect(stated: tuple[float, ...], size: tuple[int, int]) -> bool:
    scale = max(size) / max(stated)
    return all(abs(side * scale - own) <= SLACK * max(1, scale) for side, own in zip(stated, size, strict=True))
