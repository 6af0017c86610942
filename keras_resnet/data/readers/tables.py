"""A list's text as a table, whichever separator and header it has."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.readers.paths import (
    IMAGE_SUFFIXES,
    LIST_SUFFIXES,
    FileIndex,
    is_file_name,
    parts_by_name,
    split_of,
)
from keras_resnet.errors import UserError

# Titles are compared in lower case and without separators. The best comes first.
PATH_TITLES = ("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "imagename", "photo", "img")
ID_TITLES = ("imageid", "id", "fname", "idcode")
INDEX_TITLES = ("", "unnamed0", "index")
HEAD_ROWS, FEW_TABLES = 50, 5
PATH_THEN_REST = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.+)", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]


class NamesNoImage(UserError):
    """The file is no list of these images."""


@dataclass(eq=False)
class Table:
    """Without a header, the columns are called 1, 2 and so on."""

    path: Path
    index: FileIndex
    options: DataOptions
    titles: list[str]
    lines: list[int]
    columns: list[list[str]]
    image: int
    has_header: bool
    # The lines that name no image, which are not among the rows.
    without_image: list[int]
    # The split that the file's own name or folder stands for.
    part: str | None = None
    label_columns: Sequence[int] = ()

    @property
    def cells(self) -> list[str]:
        return self.columns[self.image]

    @property
    def matches_by_chance(self) -> bool:
        """Epochs and counts match numbered images."""
        of_images = plain(self.titles[self.image]).endswith((*PATH_TITLES, "id", "name"))
        return self.has_header and not of_images and all(map(is_number, self.cells))

    @property
    def label_titles(self) -> list[str]:
        return [self.titles[n] for n in self.label_columns]

    @cached_property
    def images(self) -> set[Path]:
        """Every file that its rows may mean."""
        return {path for cell in set(self.cells) for path in self.candidates(cell)}

    def candidates(self, cell: str) -> list[Path]:
        return _candidates(self.path, self.index, cell)

    def find(self, *titles: str) -> int | None:
        """The first of these titles that is there, in any letter case and spacing."""
        own = list(map(plain, self.titles))
        exact = (self.titles.index(title) for title in titles if title in self.titles)
        return next(exact, next((own.index(plain(t)) for t in titles if plain(t) and plain(t) in own), None))

    def named(self, title: str, flag: str) -> int:
        if (index := self.find(title)) is None:
            raise UserError(f"{self.path} has no column {title!r} for {flag}, only {', '.join(self.titles)}.")
        return index


def plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title).lower()


def is_counter(column: list[str]) -> bool:
    return any(column == [str(number + start) for number in range(len(column))] for start in (0, 1))


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+([.,]\d+)?|\.\d+)([eE][-+]?\d{1,2}(?<=[-+]\d\d))?", cell))


def at_path(folder: Path, cell: str) -> Path | None:
    return folder / cell if cell and os.path.isfile(folder / cell) else None  # noqa: PTH113  (it never raises)


def _candidates(source: Path, index: FileIndex, cell: str) -> list[Path]:
    """Every file that a cell may mean: a path from the list's folder, or a name or id among the images."""
    return [Path(os.path.normpath(p))] if (p := at_path(source.parent, cell)) else index.candidates(cell, ids=True)[0]


def tables_among(files: list[Path], index: FileIndex, root: Path) -> list[Path]:
    """The text files near the top. Where there are many, one that is named after an image is about that alone."""
    near = (p for p in files if len(p.relative_to(root if root in p.parents else index.root).parts) <= 2)
    tables = [path for path in near if path.suffix.lower() in LIST_SUFFIXES]
    return [path for path in tables if len(tables) <= FEW_TABLES or not index.candidates(path.stem)[0]]


def name_parts(tables: list[Table]) -> None:
    parts = parts_by_name(table.path for table in tables)
    for table in tables:
        table.part = parts[table.path] or table.index.part(table.path)


def read_table(path: Path, index: FileIndex, options: DataOptions) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise NamesNoImage(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    # The right separator is the one that leaves the most images' names in a column of their own.
    spaced, tried = _split_at_spaces(text), []
    for rows in *(_parse(text, separator, path) for separator in ",;\t|"), spaced:
        width = max((len(cells) for _, cells in rows[:HEAD_ROWS]), default=0)
        counts = [_count(path, index, _column(rows[:HEAD_ROWS], column)) for column in range(width)]
        tried += [(count, min(width, 2), rows, column) for column, count in enumerate(counts) if count]
    if not tried:
        raise NamesNoImage(
            f"No column of {path} names an image: no such file for the row {text.strip()[-80:].split(chr(10))[-1]!r}. "
            "Keep the list beside its images, with a header such as `path,label`."
        )
    *_, rows, image = max(tried, key=lambda each: each[:2])
    first = next(n for n, cell in enumerate(_column(rows, image)) if is_file_name(cell) or _count(path, index, [cell]))
    # Rows whose files are missing, or a row of units, can come before the first that is found.
    titled = [n + 1 for n, (_, cells) in enumerate(rows[:first]) if _has_image_title(cells) and _alike(rows, n + 1)]
    first = titled[-1] if titled else first
    while not titled and first and _alike(rows, first) and any(map(str.isdigit, rows[first - 1][1][image])):
        first -= 1
    header = rows[first - 1][1] if first and _alike(rows, first) else None
    is_spaced, rows = rows is spaced, rows[first:]
    last = len(header) - 1 if header else image + 1
    if is_spaced and (header or _is_one_name(path, [cells[last:] for _, cells in rows], options)):
        rows = [(line, [*cells[:last], " ".join(cells[last:])]) for line, cells in rows]
    table = _table(path, index, options, header, rows, image)
    if options.image_column and table.find(options.image_column) is None:
        raise NamesNoImage(f"{path} has no --image-column {options.image_column!r}, only {', '.join(table.titles)}.")
    better = table.find(options.image_column) if options.image_column else _image_column(table)
    return table if better in (None, image) else _table(path, index, options, header, rows, better or 0)


def _count(source: Path, index: FileIndex, cells: Iterable[str]) -> int:
    """How many different images the cells name. Paths are tried first, which needs no listing."""
    distinct = set(filter(None, cells))
    by_path = sum(bool(at_path(source.parent, cell)) for cell in distinct)
    return by_path or sum(bool(_candidates(source, index, cell)) for cell in distinct)


def _has_image_title(cells: list[str]) -> bool:
    return any(plain(cell) in PATH_TITLES + ID_TITLES for cell in cells)


def _image_column(table: Table) -> int:
    """Where images are numbered, any column of numbers seems to name them."""
    heads, titles = [column[:HEAD_ROWS] for column in table.columns], list(map(plain, table.titles))
    possible = (n for n, title in enumerate(titles) if not (title in INDEX_TITLES and is_counter(table.columns[n])))
    counts = {n: _count(table.path, table.index, heads[n]) for n in possible}
    found = [n for n, count in counts.items() if 2 * count > max(counts.values())]
    for is_better in (lambda n: any(map(is_file_name, heads[n])), lambda n: titles[n] in (*PATH_TITLES, "imageid")):
        found = list(filter(is_better, found)) or found
    if not found:
        raise NamesNoImage(f"Only the row numbers of {table.path} match images. If they are ids, give --image-column.")
    # Ids differ in more rows than a measurement does.
    best, *others = sorted(found, key=lambda n: -len(set(table.columns[n])))
    for other in others:
        rivals = len(set(table.columns[other])) == len(set(table.columns[best])) and counts[other] >= counts[best]
        pairs = zip(heads[best], heads[other], strict=True)
        if rivals and any(table.candidates(one) != table.candidates(two) for one, two in pairs):
            raise UserError(
                f"The columns {table.titles[best]!r} and {table.titles[other]!r} of {table.path} name different "
                "images. Give --image-column with one of them. Pairs of photos and masks can't be trained on yet."
            )
    return best


def _is_one_name(path: Path, rests: list[list[str]], options: DataOptions) -> bool:
    """Whether the words after each image are one label, as `Cessna 172` is, and no columns, as `cat 0 0 9 9` are."""
    rests = list(filter(None, rests))
    if options.label_separator or len(set(map(len, rests))) > 1:
        return True
    columns = list(zip(*rests, strict=True))
    numeric = [all(map(is_number, column)) for column in columns]
    if len(columns) < 2 or numeric[0] or sum(numeric) > 1 or all(map(split_of, set(columns[-1]))):
        return False
    if not numeric[-1]:
        return True
    labels, numbers = set(map(tuple, rests)), set(columns[-1])
    names = {label[:-1] for label in labels}
    if len(labels) == len(names) == len(numbers) and is_counter(sorted(numbers, key=float)):
        # Each class's index.
        return False
    if len(numbers) == len(labels) < len(rests):
        return True
    if options.label_columns:
        return False
    raise UserError(
        f"In {path}, {' '.join(rests[0])!r} could be one class, or a class and a number. "
        "Give --label-separator none for the first, or --label-columns 2 for the second."
    )


def _alike(rows: Rows, position: int) -> bool:
    """Whether the row above is part of the table, and no title."""
    above, own = rows[position - 1][1], rows[position][1]
    return (len(above) == len(own) or _has_image_title(above)) and sum(map(bool, above)) >= min(2, len(own))


def _table(
    path: Path, index: FileIndex, options: DataOptions, header: list[str] | None, rows: Rows, image: int
) -> Table:
    titles = header or [str(number) for number in range(1, len(rows[0][1]) + 1)]
    rows = [row for row in rows if row[1] != header]
    for line, cells in rows:
        if any(cells[len(titles) :]):
            raise UserError(f"Line {line} of {path} has more cells than the first. Quote a cell that has a separator.")
    without_image = [line for (line, _), cell in zip(rows, _column(rows, image), strict=True) if not cell]
    rows = [row for row in rows if any(row[1][image : image + 1])]
    columns = [_column(rows, n) for n in range(len(titles))]
    lines = [line for line, _ in rows]
    return Table(path, index, options, titles, lines, columns, image, header is not None, without_image)


def _column(rows: Rows, index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for _, cells in rows]


def _parse(text: str, separator: str, path: Path) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise NamesNoImage(f"Line {reader.line_num} of {path} is not CSV: {error}.") from None
    return [row for row in rows if any(row[1])]


def _split_at_spaces(text: str) -> Rows:
    """A path may hold spaces."""
    rows = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if match := PATH_THEN_REST.fullmatch(line):
            rows.append((number, [match[1], *match[2].split()]))
        elif line and not line.startswith("#"):
            rows.append((number, line.split()))
    return rows
