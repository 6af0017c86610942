"""Drawn shapes with their boxes, as a Pascal VOC set."""

import numpy as np
from PIL import Image, ImageDraw

from tests.helpers import picture

SMALL_DETECTOR = {"weights": "none", "stages": (1, 1, 1, 1), "width": 0.125, "size": "72x96", "epochs": 12}
KINDS = {"<disc> & co": ("ellipse", (230, 40, 40)), "square": ("rectangle", (30, 60, 230))}


def draw_shapes(rng):
    """A picture, and its shapes as (name, left, top, right, bottom). Each half has one shape or none."""
    width, height = [(128, 96), (96, 96), (144, 80)][rng.integers(3)]
    image = Image.blend(picture(width, height, rng.integers(2**31)), Image.new("RGB", (width, height), "white"), 0.7)
    shapes = []
    for start in (0, width // 2):
        if rng.random() < 0.85:
            name, (across, down) = list(KINDS)[rng.integers(2)], rng.integers(24, 46, 2)
            left, top = start + rng.integers(width // 2 - across), rng.integers(height - down)
            method, colour = KINDS[name]
            getattr(ImageDraw.Draw(image), method)((left, top, left + across - 1, top + down - 1), colour)
            shapes.append((name, *map(int, (left, top, left + across, top + down))))
    return image, shapes


def write_shapes(folder, count, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        image, shapes = draw_shapes(rng)
        image.save(folder / f"{number}.png")
        objects = "".join(
            f"<object><name><![CDATA[{name}]]></name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
            f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            for name, left, top, right, bottom in shapes
        )
        size = f"<size><width>{image.width}</width><height>{image.height}</height></size>"
        text = f"<annotation><filename>{number}.png</filename>{size}{objects}</annotation>"
        (folder / f"{number}.xml").write_text(text)
    return folder
