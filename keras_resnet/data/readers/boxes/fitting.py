"""Put an annotation's boxes on the picture as it really is: upright, and at its own size."""

from collections.abc import Callable

import numpy as np

from keras_resnet.data.decoding import opened, stored_orientation
from keras_resnet.data.readers.boxes.annotations import Annotation

# Where a stored picture's point (x, y), in fractions, lies once a quarter turn of EXIF has been applied.
TURNED: dict[int, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    5: lambda x, y: (y, x),
    6: lambda x, y: (1 - y, x),
    7: lambda x, y: (1 - y, 1 - x),
    8: lambda x, y: (y, 1 - x),
}
# Rounding may put a corner this many pixels past the edge, or a resized side this far from its aspect.
SLACK = 1


def fitted(annotation: Annotation, size: tuple[int, int]) -> tuple[np.ndarray | None, str | None]:
    """The corners in the upright picture's pixels, or None where that can't be known, and a remark on how."""
    corners = np.array([box.corners for box in annotation.boxes], float).reshape(-1, 4)
    whole, stated = np.tile(size[::-1], 2), annotation.size
    if annotation.fractions:
        return corners * whole, None
    if stated is None or stated == size or not len(corners):
        return corners, None
    frame = np.tile(stated[::-1], 2)
    fractions = corners / frame
    swapped = not _same_aspect(stated, size) and _same_aspect(stated[::-1], size)
    if (corners > frame + SLACK).any() and (corners <= whole + SLACK).all():
        return corners, "The stated size is ignored, since the boxes fit only the picture's own"
    if swapped:
        with opened(annotation.image) as image:
            turn = TURNED.get(stored_orientation(image))
        if turn is None:
            return None, "its stated width and height are swapped, and no EXIF orientation says how it was turned"
        x, y = turn(fractions[:, ::2], fractions[:, 1::2])
        turned = np.column_stack([x.min(1), y.min(1), x.max(1), y.max(1)])
        # A box whose corners are in the wrong order stays one without area.
        turned[(corners[:, 2:] <= corners[:, :2]).any(1)] = 0
        return turned * whole, "Boxes drawn before the EXIF orientation was applied are turned with the picture"
    return fractions * whole, "Boxes are scaled from the stated size to the picture's own"


def _same_aspect(stated: tuple[float, ...], size: tuple[int, int]) -> bool:
    scale = max(size) / max(stated)
    return all(abs(side * scale - own) <= SLACK * max(1, scale) for side, own in zip(stated, size, strict=True))
