"""labelme: a JSON file for each image, with a list of shapes."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from keras_resnet.config.data import DataOptions
from keras_resnet.data.readers.boxes.annotations import (
    box_reading,
    enclosing,
    json_of,
    number,
    stated_size,
    with_images,
)
from keras_resnet.data.readers.index import FileIndex
from keras_resnet.data.readers.reading import Box, Entry, Reading
from keras_resnet.data.readers.walking import start_of
from keras_resnet.errors import UserError

WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read_labelme(index: FileIndex, files: list[Path], options: DataOptions) -> Reading | None:
    # The picture itself may be inside the file, before or after the shapes.
    keys = re.compile(rb'"(shapes"\s*:\s*\[|imageData"\s*:)')
    if not (found := [path for path in files if path.suffix.lower() == ".json" and keys.search(start_of(path))]):
        return None
    reading = box_reading("labelme", index.root, found)
    for path, image, record in with_images(reading, index, _parsed):
        size = stated_size(record.get("imageHeight"), record.get("imageWidth"))
        reading.entries.append(Entry(image, part=index.part(image), boxes=_boxes(record["shapes"], path), size=size))
    # Files without any shape hold only flags, which are not read.
    return reading if not reading.entries or any(entry.boxes for entry in reading.entries) else None


def _parsed(path: Path) -> tuple[dict[str, Any], str]:
    if not (isinstance(record := json_of(path), dict) and isinstance(record.get("shapes"), list)):
        raise UserError(f"In {path}, `shapes` should be a list.")
    return record, str(record.get("imagePath"))


def _boxes(shapes: list[Any], path: Path) -> tuple[Box, ...]:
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
