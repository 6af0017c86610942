"""Pascal VOC: an XML file for each image, and lists of the splits in ImageSets."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from keras_resnet.config.data import DataOptions
from keras_resnet.data.dataset import PARTS
from keras_resnet.data.readers.boxes import annotations
from keras_resnet.data.readers.boxes.annotations import is_set, number, rotated, stated_size, with_images
from keras_resnet.data.readers.index import FileIndex, Mention
from keras_resnet.data.readers.names import split_of
from keras_resnet.data.readers.reading import MISSING, Box, Entry, Reading
from keras_resnet.data.readers.walking import start_of
from keras_resnet.data.targets import DIFFICULT, PLAIN
from keras_resnet.errors import UserError

ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>/]", re.IGNORECASE)


def read_voc(index: FileIndex, files: list[Path], options: DataOptions) -> Reading | None:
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
    for path, image, tree in with_images(reading, index, _parsed):
        part = listed.get(path) or listed.get(image) or index.part(path) or index.part(image)
        if not part and not listed_folders.isdisjoint(path.parents):
            reading.left_out[reading.name(image)] = "in no list of ImageSets"
            continue
        size = stated_size(tree.findtext("size/height"), tree.findtext("size/width"))
        # An object's `part` elements, such as a person's hands, have boxes too, and are not objects.
        boxes = tuple(_box(each, path) for each in [*tree.findall("object"), *tree.findall("objects/object")])
        reading.entries.append(Entry(image, part=part, boxes=boxes, size=size))
    reading.files.update(path for path in files if "imagesets" in map(str.lower, path.parts[-3:-1]))
    return reading


def _parsed(path: Path) -> tuple[Element, str]:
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


def _box(element: Element, path: Path) -> Box:
    if not (name := (element.findtext("name") or "").strip()):
        raise UserError(f"An <object> in {path} has no <name>. Give it its class.")

    def numbers(parent: str, *tags: str) -> list[float]:
        return [number(element.findtext(f"{parent}/{tag}"), f"<{tag}> of {name!r} in {path}") for tag in tags]

    mark = DIFFICULT if is_set(element.findtext("difficult")) else PLAIN
    if element.find("robndbox") is not None:
        # roLabelImg's turned box.
        x, y, width, height, angle = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return Box(name, rotated(corners, math.degrees(angle)), mark)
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
        lines = [
            re.sub(r"\s+(\S+\.xml|-?\d)$", "", line)
            for line in annotations.lines_of(path, annotations.MAX_SPLIT_FILE)
            if line
        ]
        mentions = [Mention(line, path) for line in lines]
        found = FileIndex(images.root, own.copy).find(mentions)
        for mention, file in zip(mentions, found, strict=True):
            if file := file or images.find([mention])[0]:
                listed[file] = PARTS[rank]
            else:
                reading.left_out[f"{mention.written} in {reading.name(path)}"] = MISSING
        folders.update([folder] if rank == 0 else [])
    return listed, folders
