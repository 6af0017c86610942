"""Put an annotation's boxes on the picture as it really is: upright, and at its own size."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from keras_resnet.data.decoding import opened, stored_orientation
from keras_resnet.data.readers.reading import Entry

Size = tuple[int, int]
# The corners in the upright picture's pixels, or None where they can't be known, and a remark on how.
Fit = tuple[np.ndarray | None, str | None]

# Where a stored picture's point (x, y), in fractions, lies once each EXIF orientation has been applied.
TURNED: dict[int, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    2: lambda x, y: (1 - x, y),
    3: lambda x, y: (1 - x, 1 - y),
    4: lambda x, y: (x, 1 - y),
    5: lambda x, y: (y, x),
    6: lambda x, y: (1 - y, x),
    7: lambda x, y: (1 - y, 1 - x),
    8: lambda x, y: (y, 1 - x),
}
# Rounding may put a corner this many pixels past the edge, or a resized side this far from its aspect.
SLACK = 1
# A stated size is wrong for all pictures of one size if this share of them have boxes that fit only the picture.
TELLING_SHARE = 0.1


def fitted(annotations: Sequence[Entry], sizes: Sequence[Size]) -> list[Fit]:
    """One tool wrote them all, so the images that show what it did settle those that don't."""
    pairs = list(zip(annotations, sizes, strict=True))
    total = Counter((each.size, size) for each, size in pairs if each.boxes)
    telling = Counter((each.size, size) for each, size in pairs if _fits_only_the_picture(each, size))
    wrong = {key for key, count in telling.items() if count >= TELLING_SHARE * total[key]}
    orientations = [_orientation(each) for each in annotations]
    ignores_exif = {
        _is_swapped(each.size, size) and (each.size, size) not in wrong
        for (each, size), orientation in zip(pairs, orientations, strict=True)
        if orientation > 4 and each.size and size[0] != size[1]
    } == {True}
    return [
        _fit(each, size, orientation, is_wrong=(each.size, size) in wrong, ignores_exif=ignores_exif)
        for (each, size), orientation in zip(pairs, orientations, strict=True)
    ]


def _fit(annotation: Entry, size: Size, orientation: int, *, is_wrong: bool, ignores_exif: bool) -> Fit:
    corners, whole, stated = _corners(annotation), np.tile(size[::-1], 2), annotation.size
    if not len(corners):
        return corners, None
    if is_wrong:
        return corners, "The stated size is ignored, since boxes fit only the picture's own"
    fractions = corners if annotation.fractions else corners / np.tile((stated or size)[::-1], 2)
    swapped = stated is not None and _is_swapped(stated, size)
    if swapped and orientation <= 4:
        return None, "its stated width and height are swapped, and no EXIF orientation says how it was turned"
    if swapped or (ignores_exif and orientation in TURNED):
        x, y = TURNED[orientation](fractions[:, ::2], fractions[:, 1::2])
        turned = np.column_stack([x.min(1), y.min(1), x.max(1), y.max(1)])
        # A box whose corners are in the wrong order stays one without area.
        turned[(corners[:, 2:] <= corners[:, :2]).any(1)] = 0
        return turned * whole, "Boxes drawn before the EXIF orientation was applied are turned with the picture"
    if stated not in (None, size):
        return fractions * whole, "Boxes are scaled from the stated size to the picture's own"
    unproven = orientation in TURNED and (stated is None or orientation <= 4 or size[0] == size[1])
    remark = "Boxes are taken as drawn after the EXIF orientation was applied" if unproven else None
    return corners * whole if annotation.fractions else corners, remark


def _corners(annotation: Entry) -> np.ndarray:
    return np.array([box.corners for box in annotation.boxes], float).reshape(-1, 4)


def _orientation(annotation: Entry) -> int:
    with opened(annotation.path) as image:
        orientation = stored_orientation(image)
    return orientation if orientation in TURNED and annotation.boxes else 1


def _fits_only_the_picture(annotation: Entry, size: Size) -> bool:
    if annotation.size in (None, size) or not annotation.boxes:
        return False
    reach = _corners(annotation)[:, :1:-1].max(0) - SLACK
    return bool((reach > annotation.size).any() and (reach <= size).all())


def _is_swapped(stated: tuple[float, ...], size: Size) -> bool:
    return stated != size and (
        stated[::-1] == size or (_same_aspect(stated[::-1], size) and not _same_aspect(stated, size))
    )


def _same_aspect(stated: tuple[float, ...], size: Size) -> bool:
    scale = max(size) / max(stated)
    return all(abs(side * scale - own) <= SLACK * max(1, scale) for side, own in zip(stated, size, strict=True))
