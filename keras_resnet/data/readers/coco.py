"""COCO: one JSON file for all images, or one for each split."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from keras_resnet.data.dataset import as_text
from keras_resnet.data.readers import annotations
from keras_resnet.data.readers.annotations import enclosing, is_set, number, rotated, stated_size
from keras_resnet.data.readers.paths import FileIndex, Mention, files_under, parts_by_name, start_of
from keras_resnet.data.readers.reading import Box, Entry, Reading
from keras_resnet.data.targets import CROWD, DIFFICULT, PLAIN
from keras_resnet.errors import UserError

# COCO's own download has these beside `instances_*.json`.
OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_")
KEYS = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
Document = dict[str, list[dict[str, Any]]]


def read_coco(index: FileIndex, files: list[Path]) -> Reading | None:
    documents = dict(_documents(files))
    boxed = [p for p, own in documents.items() if any({"bbox", "segmentation"} & set(a) for a in own["annotations"])]
    if not boxed:
        return None
    reading, parts = annotations.box_reading("COCO", index.root, boxed), parts_by_name(boxed)
    for path in boxed:
        _add_file(reading, index, path, documents[path], index.part(path) or parts[path])
    # COCO's lists of test images and its files for other tasks are accounted for.
    reading.files.update(documents, (path for path in files if path.name.startswith(OTHER_TASKS)))
    return reading


def coco_ids(path: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each image's id by its file name, and each category's by its name, from a COCO file or those in a folder.

    An image stands under its `file_name`, with forward slashes, and also under its bare name where that is unique.
    """
    path = Path(path)
    images: dict[str, Any] = {}
    categories: dict[str, Any] = {}
    for file, document in _documents(list(files_under(path)) if path.is_dir() else [path]):
        used = {_key(each.get("category_id")) for each in document["annotations"]}
        # Roboflow adds a parent category, which has no box and may share a class's name.
        ranked = sorted(document["categories"], key=lambda each: _key(each.get("id")) in used)
        own_categories = {_name(each, file): each.get("id") for each in ranked}
        own_images = {_file_name(each, file): each.get("id") for each in document["images"]}
        for found, own in (images, own_images), (categories, own_categories):
            for name, value in own.items():
                if found.setdefault(name, value) != value:
                    raise UserError(f"The COCO files in {path} give {name!r} different ids. Give one of the files.")
    if not images:
        raise UserError(f"{path} is no COCO file that lists images, and holds none.")
    bare = Counter(name.rpartition("/")[2] for name in images)
    unique = {short: value for name, value in images.items() if bare[short := name.rpartition("/")[2]] == 1}
    return unique | images, categories


def _documents(files: Iterable[Path]) -> Iterator[tuple[Path, Document]]:
    candidates = [path for path in files if path.suffix.lower() == ".json" and KEYS.search(start_of(path, 2**16))]
    if any(path.name.startswith("instances_") for path in candidates):
        candidates = [path for path in candidates if not path.name.startswith(OTHER_TASKS)]
    for path in candidates:
        found = annotations.json_of(path)
        if isinstance(found, dict) and "images" in found and ("annotations" in found or "categories" in found):
            document = {key: found.get(key) or [] for key in ("images", "annotations", "categories")}
            for key, rows in document.items():
                if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
                    raise UserError(f"In {path}, `{key}` should be a list of objects.")
            yield path, document


def _add_file(reading: Reading, index: FileIndex, path: Path, document: Document, part: str | None) -> None:
    names = {key: _name(each, path) for key, each in _by_id(document, "categories", path).items()}
    reading.declared += names.values()
    images, boxes = _by_id(document, "images", path), defaultdict(list)
    only_crowds = all(is_set(each.get("iscrowd")) for each in document["annotations"])
    for position, each in enumerate(document["annotations"], 1):
        where = f"annotation {each.get('id', position)} in {path}"
        if (name := names.get(_key(each.get("category_id")))) is None:
            raise UserError(f"The category_id {each.get('category_id')!r} of {where} is not among its `categories`.")
        boxes[_key(each.get("image_id"))].append(Box(name, _corners(each, where), _mark(each, only_crowds)))
    if all(0 < max(box.corners) <= 1 for own in boxes.values() for box in own):
        raise UserError(f"The boxes in {path} look like fractions of the picture. COCO's are in pixels.")
    for key in sorted(boxes.keys() - images.keys()):
        reading.left_out[f"image_id {key} in {reading.name(path)}"] = "has boxes, but is not among the `images`"

    mentions, keys = [Mention(_file_name(each, path), path, part) for each in images.values()], list(images)
    for row, image in annotations.mentioned_images(reading, index, mentions).items():
        size = stated_size(*map(images[keys[row]].get, ("height", "width")))
        reading.entries.append(Entry(image, part=part or index.part(image), boxes=tuple(boxes[keys[row]]), size=size))


def _by_id(document: Document, kind: str, path: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for each in document[kind]:
        if each.get("id") is None:
            raise UserError(f"One of the `{kind}` in {path} has no `id`.")
        if found.setdefault(_key(each["id"]), each) != each:
            raise UserError(f"Two `{kind}` in {path} have the id {each['id']!r}. Give each its own.")
    return found


def _key(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _name(category: dict[str, Any], path: Path) -> str:
    if category.get("name") is None or not (name := str(category["name"]).strip()):
        raise UserError(f"Category {category.get('id')!r} in {path} has no `name`.")
    return as_text(name)


def _file_name(image: dict[str, Any], path: Path) -> str:
    # LVIS gives only an address, which ends in the name.
    if not isinstance(name := image.get("file_name") or image.get("coco_url"), str):
        raise UserError(f"Image {image.get('id')!r} in {path} has no `file_name`.")
    return as_text(PureWindowsPath(name.strip()).as_posix())


def _corners(annotation: dict[str, Any], where: str) -> tuple[float, ...]:
    """A bbox is the left, top, width and height in pixels, from 0. Without one, the outline gives it."""
    bbox, outlines = annotation.get("bbox"), annotation.get("segmentation")
    if isinstance(bbox, list) and len(bbox) == 4:
        left, top, width, height = (number(value, f"Each value in the bbox of {where}") for value in bbox)
        # CVAT gives the box as it was before it was turned.
        attributes = annotation.get("attributes")
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else annotation.get("rotation")
        return rotated((left, top, left + width, top + height), number(degrees or 0, f"The rotation of {where}"))
    if not bbox and isinstance(outlines, list) and all(isinstance(each, list) for each in outlines):
        points = [number(value, f"Each value in the outline of {where}") for each in outlines for value in each]
        if len(points) > 1:
            return enclosing(points)
    raise UserError(f"The bbox of {where} should be [left, top, width, height], and is {repr(bbox)[:60]}.")


def _mark(annotation: dict[str, Any], only_crowds: bool) -> int:
    # CVAT, whose files have `attributes`, sets `iscrowd` on every mask. So does any tool that sets it on all of them.
    is_one_mask = isinstance(annotation.get("segmentation"), dict) and (only_crowds or "attributes" in annotation)
    if is_set(annotation.get("iscrowd")) and not is_one_mask:
        return CROWD
    # Converters from VOC keep its difficult mark under one of these names.
    return DIFFICULT if is_set(annotation.get("ignore")) or is_set(annotation.get("difficult")) else PLAIN
