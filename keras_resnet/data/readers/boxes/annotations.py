"""What the readers of boxes share: limits, and the reading of files and numbers."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from keras_resnet.console import tracked
from keras_resnet.data.readers.index import FileIndex, Mention
from keras_resnet.data.readers.reading import MISSING, Evidence, Reading
from keras_resnet.data.readers.walking import name_under
from keras_resnet.errors import UserError

# Of a file about one image, and of one about a whole split. COCO's largest has 470 MB.
MAX_IMAGE_FILE, MAX_SPLIT_FILE = 5 * 10**6, 10**9
MAX_NAMES_FILE = 10**6
Record = TypeVar("Record")


def box_reading(kind: str, root: Path, files: Sequence[Path]) -> Reading:
    where = name_under(root, min(files)) + f" and {len(files) - 1:,} more file{'s' * (len(files) > 2)}" * (
        len(files) > 1
    )
    return Reading(f"{kind} boxes in {where}".strip(), Evidence.BOXES, root, files=set(files))


def with_images(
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
            reading.left_out[reading.name(path)] = MISSING


def content(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise UserError(f"{path} has {size / 1e6:,.1f} MB. The limit for such a file is {limit // 10**6:,} MB.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None


def lines_of(path: Path, limit: int) -> list[str]:
    try:
        return [line.strip() for line in content(path, limit).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as that.") from None


def json_of(path: Path) -> Any:
    try:
        return json.loads(content(path, MAX_SPLIT_FILE))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def enclosing(points: Sequence[float]) -> tuple[float, ...]:
    """The box around an outline, which is x, y, x, y and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def rotated(corners: Sequence[float], degrees: float) -> tuple[float, ...]:
    """The box around one that was turned about its centre."""
    if not degrees % 180:
        return tuple(corners)
    left, top, right, bottom = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, across, down = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    across, down = across * cos + down * sin, across * sin + down * cos
    return x - across, y - down, x + across, y + down


def number(value: Any, where: str) -> float:
    try:
        if math.isfinite(found := float(value)):
            return found
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{where} should be a number, and is {'missing' if value is None else repr(value)[:40]}.")


def is_set(flag: Any) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    """Tools write 0, or nothing, for a size that they don't know."""
    try:
        size = number(height, "height"), number(width, "width")
    except UserError:
        return None
    return size if min(size) > 0 else None
