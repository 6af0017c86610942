"""Write data sets as they are published. Each holds the same photos: per class, three to train on and one more."""

import numpy as np
from PIL import Image

from keras_resnet.config.data import DataOptions
from keras_resnet.data.sources import open_data
from tests.helpers import picture, saved

CLASSES = ("cat", "dog", "sea lion")
PHOTOS = [
    (name, number, saved(picture(seed=4 * k + number), "JPEG")) for k, name in enumerate(CLASSES) for number in range(4)
]


def fields(name, number):
    k, held = CLASSES.index(name), number == 3
    values = {
        "c": name,
        "k": k,
        "n": number,
        "id": 4 * k + number,
        "odd": number % 2,
        "back": 11 - 4 * k - number,
        "held": held,
        "kind": ("pet", "pet", "wild")[k],
    }
    values["hot"] = ",".join(str(int(each == name)) for each in CLASSES)
    return values | {"s": ("train", "test")[held], "S": ("Train", "Test")[held], "own": k if held else 3 * k + number}


def write(root, files, lists=()):
    """`files` and each list's name and row are templates."""
    for name, number, content in PHOTOS:
        values = fields(name, number)
        path = root / (files if isinstance(files, str) else files[number == 3]).format(**values)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        for list_name, header, row, *only in lists:
            if not only or only[0] == values["s"]:
                path = root / list_name.format(**values)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text((path.read_text() if path.exists() else header) + row.format(**values) + "\n")
    return root


def write_masks(root, files):
    for name, number, _ in PHOTOS:
        path, mask = root / files.format(**fields(name, number)), np.zeros((36, 48), np.uint8)
        mask[8 : 16 + 8 * (number % 2), 8:32] = 1 if path.suffix == ".png" else 255
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(path)
    return root


def read(data, **options):
    data = open_data(data, DataOptions.of(options))
    return sorted(
        (split.source(row).read_bytes(), part, data.class_names[split.labels[row][0]])
        for part, split in data.splits.items()
        for row in range(len(split))
    )


def expected(held="test"):
    rows = [(content, held if number == 3 else "train", name) for name, number, content in PHOTOS]
    return sorted(row for row in rows if row[1])
