"""Pascal VOC: an XML file for each image, and lists of the splits in ImageSets."""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from keras_resnet.console import tracked
from keras_resnet.data.boxes import DIFFICULT, PLAIN
from keras_resnet.data.readers.boxes.annotations import (
    MAX_IMAGE_FILE,
    MAX_SPLIT_FILE,
    MISSING,
    Annotation,
    Box,
    Reading,
    content,
    is_set,
    lines_of,
    number,
    start_of,
    stated_size,
)
from keras_resnet.data.readers.boxes.pictures import Pictures, plain, stem_of
from keras_resnet.data.readers.names import split_of
from keras_resnet.errors import UserError

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _voc_files(others: list[Path], pictures: Pictures) -> list[Path]:
    """Beside files that are plainly VOC's, one that is named after a picture counts too, though it may be damaged."""
    # Stanford Dogs gives its files no suffix.
    files = [path for path in others if path.suffix.lower() in (".xml", "")]
    sure = {path for path in files if re.search(rb"<annotation[\s>/]", start_of(path))}
    folders = {path.parent for path in sure}
    return [
        path for path in files if path in sure or (path.suffix and path.parent in folders and pictures.named(path.stem))
    ]


def read_voc(pictures: Pictures, others: list[Path]) -> Reading | None:
    if not (files := _voc_files(others, pictures)):
        return None
    reading, sets = Reading("Pascal VOC", pictures.root), _image_sets(others)
    unseen = {(folder, stem): entry for folder, stems in sets.items() for stem, entry in stems.items()}
    # Files are renamed more often than the name inside them is mended, so their own name counts first.
    namesakes = {path: pictures.find(path.stem, path, pictures.part(path)) for path in files}
    taken = set(namesakes.values())
    for path, image in tracked("Reading boxes", namesakes.items(), len(files), "file"):
        tree, part = _parsed(path), pictures.part(path)
        if (
            image is None
            and (named := pictures.find((tree.findtext("filename") or "").strip(), path, part)) not in taken
        ):
            image = named
        folder = next((folder for folder in path.parents if folder in sets), None)
        stems = [stem_of(path.stem), *([stem_of(image.name)] if image else [])]
        listed = next((sets[folder][stem] for stem in stems if stem in sets[folder]), None) if folder else None
        for stem in stems if folder else ():
            unseen.pop((folder, stem), None)  # type: ignore[arg-type]
        if image is None:
            reading.left_out[reading.name(path)] = MISSING
            continue
        part = listed[0] if listed else part or pictures.part(image)
        if folder and not part and any(own == "train" for own, _ in sets[folder].values()):
            reading.left_out[reading.name(image)] = "in no list of ImageSets"
            continue
        size = stated_size(tree.findtext("size/height"), tree.findtext("size/width"))
        # An object's `part` elements, such as a person's hands, have boxes too, and are not objects.
        reading.add(Annotation(image, [_box(each, path) for each in tree.findall("object")], part, size))
    for (_, stem), (_, source) in unseen.items():
        if not pictures.named(stem):
            reading.left_out[f"{stem} in {reading.name(source)}"] = MISSING
    return reading


def _parsed(path: Path) -> Element:
    try:
        return ElementTree.fromstring(content(path, MAX_IMAGE_FILE).lstrip(b" \t\r\n"))
    except DefusedXmlException:
        raise UserError(f"{path} declares XML entities, which are not read. Take its DOCTYPE out.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not well-formed XML in UTF-8: {error}. Mend it, or take it out.") from None


def _box(element: Element, path: Path) -> Box:
    if not (name := (element.findtext("name") or "").strip()):
        raise UserError(f"An <object> in {path} has no <name>. Give it its class.")
    left, top, right, bottom = (
        number(element.findtext(f"bndbox/{tag}"), f"<{tag}> of {name!r} in {path}") for tag in CORNERS
    )
    # VOC counts pixels from 1, and a box includes its last one. A 0 from a tool that counts from 0 is the edge too.
    # Two equal corners are a click without a drag, and stay without area.
    if (left, top) != (right, bottom):
        left, top = (start - 1 if start >= 1 else min(start, 0) for start in (left, top))
    return Box(name, (left, top, right, bottom), DIFFICULT if is_set(element.findtext("difficult")) else PLAIN)


def _image_sets(others: list[Path]) -> dict[Path, dict[str, tuple[str, Path]]]:
    """For each folder that has ImageSets, each listed name's split and list."""
    lists = defaultdict(list)
    for path in others:
        if path.suffix.lower() == ".txt" and split_of(path.stem):
            above = [plain(name) for name in path.parts[-3:-1]]
            if above == ["imagesets", "main"] or above[-1] == "imagesets":
                lists[path.parents[2 if above[-1] == "main" else 1]].append(path)
    sets: dict[Path, dict[str, tuple[str, Path]]] = defaultdict(dict)
    for folder, paths in lists.items():
        # A later list wins: `trainval` only adds what `train` and `val` lack, and test images are never trained on.
        for path in sorted(paths, key=lambda p: ["train", "val", "test"].index(str(split_of(p.stem)))):
            for line in filter(None, lines_of(path, MAX_SPLIT_FILE)):
                sets[folder][stem_of(re.split(r"[\\/]", line)[-1])] = str(split_of(path.stem)), path
    return dict(sets)
