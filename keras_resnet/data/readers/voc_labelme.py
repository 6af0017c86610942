"""Formats with a file for each image: Pascal VOC's XML, with its splits in ImageSets, and labelme's JSON."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from keras_resnet.console import tracked
from keras_resnet.data.dataset import PARTS
from keras_resnet.data.readers import annotations
from keras_resnet.data.readers.annotations import centred, enclosing, is_set, number, rotated, stated_size
from keras_resnet.data.readers.paths import FileIndex, Mention, split_of, start_of
from keras_resnet.data.readers.reading import Box, Entry, Reading
from keras_resnet.data.targets import DIFFICULT, PLAIN
from keras_resnet.errors import UserError

ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
WITHOUT_AREA = ("point", "points", "line", "linestrip")
Record = TypeVar("Record")


def _with_images(
    reading: Reading, index: FileIndex, parse: Callable[[Path], tuple[Record, str]]
) -> Iterator[tuple[Path, Path, Record]]:
    """Each of the reading's files, with its image and its content. `parse` also gives the image's name as written.

    Files are renamed more often than the name inside them is mended, so their own name counts first.
    """
    files = sorted(reading.files)
    taken = set(namesakes := index.beside(files))
    for path, image in tracked("Reading boxes", zip(files, namesakes, strict=True), len(files), "file"):
        record, written = parse(path)
        if image is None and (named := index.find([Mention(written, path, index.part(path))])[0]) not in taken:
            image = named
        if image:
            yield path, image, record
        else:
            reading.left_out[reading.name(path)] = annotations.MISSING


def read_voc(index: FileIndex, files: list[Path]) -> Reading | None:
    # Stanford Dogs gives its files no suffix.
    possible = [path for path in files if path.suffix.lower() in (".xml", "")]
    sure = {path for path in possible if ROOT_TAG.search(start_of(path))}
    # Beside files that are plainly VOC's, one that is named after a picture counts too, though it may be damaged.
    folders = {path.parent for path in sure}
    found = [p for p in possible if p in sure or (p.suffix and p.parent in folders and index.candidates(p.name)[0])]
    if not found:
        return None
    reading = annotations.box_reading("Pascal VOC", index.root, found)
    listed, listed_folders = _image_sets(index, found, files, reading)
    for path, image, tree in _with_images(reading, index, _voc_file):
        part = listed.get(path) or listed.get(image) or index.part(path) or index.part(image)
        if not part and not listed_folders.isdisjoint(path.parents):
            reading.left_out[reading.name(image)] = "in no list of ImageSets"
            continue
        size = stated_size(tree.findtext("size/height"), tree.findtext("size/width"))
        # An object's `part` elements, such as a person's hands, have boxes too, and are not objects.
        boxes = tuple(_voc_box(each, path) for each in [*tree.findall("object"), *tree.findall("objects/object")])
        reading.entries.append(Entry(image, part=part, boxes=boxes, size=size))
    reading.files.update(path for path in files if "imagesets" in map(str.lower, path.parts[-3:-1]))
    return reading


def _voc_file(path: Path) -> tuple[Element, str]:
    try:
        tree = ElementTree.fromstring(annotations.content(path, annotations.MAX_IMAGE_FILE).lstrip(b" \t\r\n"))
    except DefusedXmlException:
        raise UserError(f"{path} declares XML entities, which are not read. Take its DOCTYPE out.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not well-formed XML in UTF-8: {error}. Mend it, or take it out.") from None
    for element in tree.iter():
        # Tools differ in their namespaces and capitals.
        element.tag = element.tag.rpartition("}")[2].lower()
    return tree, tree.findtext("filename") or ""


def _voc_box(element: Element, path: Path) -> Box:
    if not (name := (element.findtext("name") or "").strip()):
        raise UserError(f"An <object> in {path} has no <name>. Give it its class.")

    def numbers(parent: str, *tags: str) -> list[float]:
        return [number(element.findtext(f"{parent}/{tag}"), f"<{tag}> of {name!r} in {path}") for tag in tags]

    mark = DIFFICULT if is_set(element.findtext("difficult")) else PLAIN
    if element.find("robndbox") is not None:
        # roLabelImg's turned box.
        *extent, angle = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return Box(name, rotated(centred(*extent), math.degrees(angle)), mark)
    left, top, right, bottom = numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
    # VOC counts pixels from 1, and a box includes its last one. A 0 from a tool that counts from 0 is the edge too.
    # Two equal corners are a click without a drag, and stay without area.
    if (left, top) != (right, bottom):
        left, top = (start - 1 if start >= 1 else min(start, 0) for start in (left, top))
    # CVAT gives the box as it was before it was turned.
    degrees = element.findtext("attributes/attribute[name='rotation']/value") or 0
    return Box(name, rotated((left, top, right, bottom), number(degrees, f"The rotation of {name!r} in {path}")), mark)


def _image_sets(
    images: FileIndex, xmls: list[Path], files: list[Path], reading: Reading
) -> tuple[dict[Path, str], set[Path]]:
    """The split of each annotation or image that ImageSets lists, and the folders whose training images it lists."""
    lists, listed, folders = [], dict[Path, str](), set[Path]()
    for path in files:
        above = [name.lower() for name in path.parts[-3:-1]]
        if (part := split_of(path.stem)) and (above == ["imagesets", "main"] or above[-1] == "imagesets"):
            lists.append((PARTS.index(part), path, path.parents[2 if above[-1] == "main" else 1]))
    # A later list wins: `trainval` only adds what `train` and `val` lack, and test images are never trained on.
    for rank, path, folder in sorted(lists):
        own = [each for each in xmls if folder in each.parents]
        # A line may go on after its id, with a second path or a mark.
        lines = filter(None, annotations.lines_of(path, annotations.MAX_SPLIT_FILE))
        mentions = [Mention(re.sub(r"\s+(\S+\.xml|-?\d)$", "", line), path) for line in lines]
        for mention, file in zip(mentions, FileIndex(images.root, own.copy).find(mentions), strict=True):
            found = [file] if file else annotations.mentioned_images(reading, images, [mention]).values()
            listed |= dict.fromkeys(found, PARTS[rank])
        folders.update([folder] if rank == 0 else [])
    return listed, folders


def read_labelme(index: FileIndex, files: list[Path]) -> Reading | None:
    # The picture itself may be inside the file, before or after the shapes.
    keys = re.compile(rb'"(shapes"\s*:\s*\[|imageData"\s*:)')
    if not (found := [path for path in files if path.suffix.lower() == ".json" and keys.search(start_of(path))]):
        return None
    reading = annotations.box_reading("labelme", index.root, found)
    for path, image, record in _with_images(reading, index, _labelme_file):
        size = stated_size(record.get("imageHeight"), record.get("imageWidth"))
        reading.entries.append(
            Entry(image, part=index.part(image), boxes=_labelme_boxes(record["shapes"], path), size=size)
        )
    # Files without any shape hold only flags, which are not read.
    return reading if not reading.entries or any(entry.boxes for entry in reading.entries) else None


def _labelme_file(path: Path) -> tuple[dict[str, Any], str]:
    if not (isinstance(record := annotations.json_of(path), dict) and isinstance(record.get("shapes"), list)):
        raise UserError(f"In {path}, `shapes` should be a list.")
    return record, str(record.get("imagePath"))


def _labelme_boxes(shapes: list[Any], path: Path) -> tuple[Box, ...]:
    """Outlines that share a label and a `group_id` are parts of one object."""
    objects: dict[tuple[str, str], list[float]] = defaultdict(list)
    for position, shape in enumerate(shapes, 1):
        where = f"shape {position} in {path}"
        try:
            name, kind = str(shape["label"]).strip(), shape.get("shape_type") or "polygon"
            points = [number(value, f"Each point of {where}") for x, y in shape["points"] for value in (x, y)]
            if kind == "circle":
                # Its centre, and a point on its edge.
                (x, y), radius = points[:2], math.dist(points[:2], points[2:])
                points = [x - radius, y - radius, x + radius, y + radius]
            corners = enclosing(points)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"The `label` or the `points` of {where} can't be read: {error}") from None
        group = shape.get("group_id") if kind == "polygon" else None
        # A point or a line becomes a box without area, which is left out by name.
        objects[name, f"shape {position}" if group is None else str(group)] += (
            corners[:2] * 2 if kind in WITHOUT_AREA else corners
        )
    return tuple(Box(name, enclosing(points)) for (name, _), points in objects.items())
