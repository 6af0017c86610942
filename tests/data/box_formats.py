"""Write boxes as labelling tools do. A box is a class, then its left, top, right and bottom in pixels from 0."""

import json

import numpy as np

from keras_resnet.config.data import DataOptions
from keras_resnet.data.sources import open_data
from tests.helpers import picture, saved

HEIGHT, WIDTH = 40, 64
NAMES = ("zebra", "unused", "ant", "sea lion")
SCENES = {
    "a": ("train", [("zebra", 0, 0, 10, 20), ("ant", 30, 5, 64, 40)]),
    "b": ("train", [("sea lion", 7, 9, 23, 31)]),
    "c": ("train", []),
    "d": ("val", [("ant", 1, 2, 3, 4)]),
    "e": ("test", [("zebra", 20, 10, 50, 30)]),
}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def photo(path, size=(HEIGHT, WIDTH)):
    return put(path, saved(picture(*size[::-1], seed=sum(path.as_posix().encode())), "JPEG"))


def voc(boxes, size=(HEIGHT, WIDTH), filename="wrong.jpg", extra=""):
    objects = "".join(
        f"<object><name>{name}</name>{extra}<bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for name, left, top, right, bottom in boxes
    )
    stated = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>{stated}\n{objects}</annotation>\n"


def coco(images, size=(HEIGHT, WIDTH), key=int, **extra):
    """`images` holds each file name's boxes. The categories' ids have gaps."""
    rows = [(index, box) for index, boxes in enumerate(images.values()) for box in boxes]
    return json.dumps(
        {
            "images": [
                {"id": key(100 + index), "file_name": name, "height": size[0], "width": size[1]}
                for index, name in enumerate(images)
            ],
            "categories": [{"id": 7 * index, "name": name} for index, name in enumerate(NAMES)],
            "annotations": [
                {"image_id": key(100 + i), "category_id": key(7 * NAMES.index(name)), "bbox": [x, y, r - x, b - y]}
                | extra
                for i, (name, x, y, r, b) in rows
            ],
        }
    )


def yolo(boxes, size=(HEIGHT, WIDTH)):
    h, w = size
    return "".join(
        f"{NAMES.index(name)} {(x + r) / 2 / w:.6f} {(y + b) / 2 / h:.6f} {(r - x) / w:.6f} {(b - y) / h:.6f}\n"
        for name, x, y, r, b in boxes
    )


def write(root, image, annotation, files=(), scenes=SCENES, size=(HEIGHT, WIDTH)):
    """Paths are templates. Each of `files` is a path and a text, which is added for each image if it has a field."""
    documents = {}
    for name, (part, boxes) in scenes.items():
        fields = {"n": name, "s": part, "S": part.replace("val", "valid")}
        photo(root / image.format(**fields), size)
        path = root / annotation.format(**fields)
        if path.suffix == ".json":
            documents.setdefault(path, {})[f"{name}.jpg"] = boxes
        else:
            put(path, (voc if path.suffix == ".xml" else yolo)(boxes, size))
        for target, text in files:
            path, repeats = root / target.format(**fields), "{n}" in text
            put(path, (path.read_text() if path.exists() else "") + text.format(**fields) if repeats else text)
    for path, images in documents.items():
        put(path, coco(images, size))
    return root


def opened(data, model_task=None, **options):
    return open_data(data, DataOptions.of(options), task=model_task)


def scenes_of(data):
    return {
        split.source(row).stem: (
            part,
            [
                (data.class_names[label], *corners)
                for label, corners in zip(boxes.classes, np.round(boxes.pixels, 2).tolist(), strict=True)
            ],
        )
        for part, split in data.splits.items()
        for row, boxes in enumerate(split.labels)
    }
