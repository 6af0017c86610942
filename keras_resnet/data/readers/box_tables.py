"""A table with a row for each box."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from keras_resnet.config.data import DataOptions
from keras_resnet.data.readers import columns
from keras_resnet.data.readers.annotations import box_reading, mentioned_images, number, stated_size
from keras_resnet.data.readers.paths import FileIndex, Mention
from keras_resnet.data.readers.reading import Box, Entry, Reading
from keras_resnet.data.readers.tables import Table, is_number, name_parts, plain, read_table, tables_among
from keras_resnet.errors import UserError

# The titles of a box's four columns, after any prefix such as `bbox_`.
PREFIX = "(b?box|boundingbox|roi)?"
CORNERS = ("xmin|x1|xtl|left", "ymin|y1|ytl|top", "xmax|x2|xbr|right", "ymax|y2|ybr|bottom")
EXTENT = ("w|width", "h|height")
FORMS = {
    "corners": CORNERS,
    "corners from 0": ("x0", "y0", "x1", "y1"),
    "centre": ("[xc]{2}|xcent(er|re)|cent(er|re)x", "[yc]{2}|ycent(er|re)|cent(er|re)y", *EXTENT),
    "extent": (f"x|{CORNERS[0]}", f"y|{CORNERS[1]}", *EXTENT),
}
SIZE = ("(image|img)?(height|h)", "(image|img)?(width|w)")
ONE_CLASS = "object"
NUMBER = re.compile(r"-?[\d.]+(?:e[-+]?\d+)?")


def read_box_tables(index: FileIndex, files: list[Path], options: DataOptions) -> Reading | None:
    found = {}
    for path in tables_among(files, index, index.root):
        # A table that can't be read is the list reader's to explain.
        with suppress(UserError):
            table = read_table(path, index, options)
            if not table.matches_by_chance and (boxed := _box_columns(table)):
                found[table] = boxed
    if not found:
        return None
    reading = box_reading("", index.root, [table.path for table in found])
    name_parts(list(found))
    for table, (form, own) in found.items():
        _add_table(reading, table, form, own)
    return reading


def _titled(table: Table, pattern: str, taken: Sequence[int] = ()) -> int | None:
    """The longest title that fits, so that `bbox_width` comes before the picture's `width`."""
    found = [n for n, title in enumerate(table.titles) if re.fullmatch(pattern, plain(title))]
    return max((n for n in found if n not in taken), key=lambda n: len(table.titles[n]), default=None)


def _box_columns(table: Table) -> tuple[str, list[int]] | None:
    """The form of the boxes, and their four columns or the one that has all four numbers."""
    for form, patterns in FORMS.items():
        titled = [n for pattern in patterns if (n := _titled(table, f"{PREFIX}({pattern})")) is not None]
        if len(titled) == 4:
            # Beside `w`, `width` is the picture's.
            short = [table.find("w"), table.find("h")] if form in ("centre", "extent") else [None]
            return form, titled if None in short else [*titled[:2], *short]
    packed = table.find("bbox", "box", "boundingbox")
    if packed is not None and any(map(NUMBER.search, table.columns[packed])):
        return "untitled", [packed]
    # Without a header, four numbers in a row are a box if they always make one.
    numeric = [n for n, cells in enumerate(table.columns) if all(map(is_number, filter(None, cells))) and any(cells)]
    runs = (list(range(start, start + 4)) for start in numeric if not table.has_header and len(numeric) <= 5)
    for own in filter((set(numeric) - {table.image}).issuperset, runs):
        if _are_corners(values := _values(table, own)) and values.max() > 2:
            return "corners", own
    return None


def _values(table: Table, own: list[int]) -> np.ndarray:
    """Four numbers a row. NaN where the row is blank, which says that its image has no object."""
    rows = []
    for line, *cells in zip(table.lines, *(columns.without_missing(table.columns[n]) for n in own), strict=True):
        written = NUMBER.findall(cells[0]) if len(own) == 1 else [cell.replace(",", ".") for cell in cells]
        if any(written) and len(written) != 4:
            raise UserError(f"The box in line {line} of {table.path} should be four numbers.")
        where = f"Each value of the box in line {line} of {table.path}"
        rows.append([number(cell, where) for cell in written] if any(written) else [np.nan] * 4)
    return np.array(rows)


def _are_corners(values: np.ndarray) -> bool:
    return not (values[:, 2:] < values[:, :2]).any()


def _add_table(reading: Reading, table: Table, form: str, own: list[int]) -> None:
    values = _values(table, own)
    fractions = bool(np.nanmax(values, initial=0) <= 1.5)
    if form == "untitled":
        # Widths and heights are sometimes less than a box's left and top. Its right and bottom never are.
        form = "corners" if _are_corners(values) else "extent"
    if form == "extent" and fractions and (len(own) == 1 or plain(table.titles[own[0]]).endswith("x")):
        raise UserError(
            f"The boxes in {table.path} could start at a corner or at the centre. "
            "Title their columns xmin, ymin, width and height, or x_center, y_center, width and height."
        )
    if form in ("centre", "extent"):
        start = values[:, :2] - values[:, 2:] / 2 * (form == "centre")
        values = np.hstack([start, start + values[:, 2:]])
    size = [_titled(table, pattern, own) for pattern in SIZE]
    table.label_columns = _label_column(table, [*own, *(n for n in size if n is not None)])
    others = *size, columns.group_column(table)
    heights, widths, groups = ([""] * len(values) if n is None else table.columns[n] for n in others)
    names = table.columns[table.label_columns[0]] if table.label_columns else [ONE_CLASS] * len(values)

    parts, rows, blank = columns.parts(table), defaultdict(list), np.isnan(values).any(1)
    mentions = [Mention(cell, table.path, part) for cell, part in zip(table.cells, parts, strict=True)]
    for row, image in mentioned_images(reading, table.index, mentions, ids=True).items():
        if not (names[row] or blank[row]):
            raise UserError(f"The box in line {table.lines[row]} of {table.path} has no class.")
        rows[image, parts[row] or table.index.part(image)].append(row)
    for (image, part), (first, *later) in rows.items():
        boxes = tuple(Box(names[n], tuple(values[n].tolist())) for n in (first, *later) if not blank[n])
        stated = None if fractions else stated_size(heights[first], widths[first])
        reading.entries.append(Entry(image, (), part, groups[first], boxes=boxes, size=stated, fractions=fractions))


def _label_column(table: Table, taken: list[int]) -> list[int]:
    """A box's other columns are as often its source or score as its class, so the class needs a title that says so."""
    possible = columns.possible_labels(table, taken)
    titled = [n for n in possible if columns.is_label_title(table.titles[n]) or plain(table.titles[n]) == "name"]
    if not table.options.label_columns and possible and not titled and table.has_header:
        raise UserError(
            f"Which column of {table.path} holds the boxes' classes? Give --label-columns with one of "
            f"{', '.join(table.titles[n] for n in possible)}, or with none if all boxes are of one class."
        )
    others = set(range(len(table.titles))) - set(titled or possible)
    return columns.label_columns(table, (), others)[:1]
