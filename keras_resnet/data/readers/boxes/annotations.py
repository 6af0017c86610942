"""What each format's reader gives, and the limits that they share."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from keras_resnet.data.boxes import MAX_BOXES, PLAIN
from keras_resnet.data.readers.walking import name_under
from keras_resnet.errors import UserError

# Of a file about one image, and of one about a whole split. COCO's largest has 470 MB.
MAX_IMAGE_FILE, MAX_SPLIT_FILE = 5 * 10**6, 10**9
MAX_NAMES_FILE = 10**6
MISSING = "its image is missing"


class Box(NamedTuple):
    name: str
    # Left, top, right and bottom, from 0 at the picture's top left edge.
    corners: tuple[float, ...]
    mark: int = PLAIN


@dataclass(frozen=True)
class Annotation:
    image: Path
    boxes: list[Box]
    part: str | None
    # The height and width that the corners refer to, where the file states them.
    size: tuple[float, float] | None = None
    # Whether the corners are fractions of the upright picture, not pixels.
    fractions: bool = False


@dataclass
class Reading:
    """One format's account of the images under `root`."""

    format: str
    root: Path
    # Whether a file says that the folder is a data set of boxes.
    described: bool = False
    # The classes that the files list, with or without a box.
    declared: set[str] = field(default_factory=set)
    annotations: list[Annotation] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    # The names that each remark applies to.
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def name(self, path: Path) -> str:
        return name_under(self.root, path)

    def add(self, annotation: Annotation) -> None:
        if len(annotation.boxes) > MAX_BOXES:
            raise UserError(
                f"{annotation.image} has {len(annotation.boxes):,} boxes. The limit is {MAX_BOXES} an image: "
                "cut it into tiles, or take it out."
            )
        self.annotations.append(annotation)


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


def start_of(path: Path, size: int = 4096) -> bytes:
    """Enough to tell what a file is, with the zeros of UTF-16 taken out."""
    if not path.is_file():
        return b""
    try:
        with path.open("rb") as file:
            return file.read(size).replace(b"\0", b"")
    except OSError:
        return b""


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
