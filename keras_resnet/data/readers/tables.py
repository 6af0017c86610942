"""A list's text as a table, whichever separator and header it has."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from keras_resnet.data.readers.locating import Locator
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES
from keras_resnet.errors import UserError

# Titles are compared in lower case and without separators. The best comes first.
PATH_TITLES = ("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "imagename", "photo", "img")
ID_TITLES = ("imageid", "id", "fname", "idcode")
HEAD_ROWS = 50
PATH_THEN_REST = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.+)", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """Without a header, the columns are called 1, 2 and so on."""

    path: Path
    titles: list[str]
    lines: list[int]
    columns: list[list[str]]
    image: int
    has_header: bool

    def find(self, *titles: str) -> int | None:
        return _find(self.titles, titles)

    def named(self, title: str, flag: str) -> int:
        if (index := self.titles.index(title) if title in self.titles else self.find(title)) is None:
            raise UserError(
                f"{self.path} has no column {title!r} for {flag}. Its columns are {', '.join(self.titles)}."
            )
        return index


def plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title).lower()


def read_table(path: Path, locator: Locator, image_column: str | None) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    readings = [*(_parse(text, separator, path) for separator in ",;\t|"), _split_at_spaces(text)]
    titles = [image_column] if image_column else [*PATH_TITLES, *ID_TITLES]
    for rows in readings:
        for position, (_, header) in enumerate(rows[:HEAD_ROWS]):
            body = rows[position + 1 :]
            # A title above the table may hold such a word too, but has other cells than the rows below it.
            if len(header) > 1 and body and len(body[-1][1]) > 1:
                for image in (index for title in titles if (index := _find(header, [title])) is not None):
                    if locator.count(_column(body[:HEAD_ROWS], image)):
                        return _table(path, header, body, image)
    return _by_content(path, readings, locator, image_column)


def _by_content(path: Path, readings: list[Rows], locator: Locator, image_column: str | None) -> Table:
    """The image column is the one that names the most images."""

    def best(rows: Rows) -> tuple[int, int, int]:
        head = rows[:HEAD_ROWS]
        width = max((len(cells) for _, cells in head), default=0)
        indices = [int(image_column) - 1] if image_column and image_column.isdigit() else range(width)
        return max(
            ((locator.count(_column(head, index)), min(width, 2), -index) for index in indices), default=(0, 0, 0)
        )

    (found, _, image), rows = max(((best(rows), rows) for rows in readings), key=lambda pair: pair[0][:2])
    if not found:
        shown = " | ".join(max(readings, key=lambda rows: len(rows[-1][1]) if rows else 0)[-1][1]) if rows else ""
        raise UserError(
            f"No column of {path} names an image in or under {locator.root}: no such file for the row {shown[:80]!r}. "
            "Keep the list beside its images, with a header such as `path,label`."
        )
    image = -image
    first = next(n for n, cell in enumerate(_column(rows, image)) if _is_file_name(cell) or locator.count([cell]))
    # Rows whose files are missing can come before the first that is found.
    while first and any(map(str.isdigit, _column([rows[first - 1]], image)[0])) and _alike(rows, first):
        first -= 1
    header = rows[first - 1][1] if first and _alike(rows, first) else None
    if image_column and not image_column.isdigit():
        problem = "names no image" if _find(header or [], [image_column]) is not None else "is not there"
        raise UserError(f"The --image-column {image_column!r} of {path} {problem}.")
    return _table(path, header, rows[first:], image)


def _alike(rows: Rows, position: int) -> bool:
    return len(rows[position - 1][1]) == len(rows[position][1]) and sum(map(bool, rows[position - 1][1])) >= min(
        2, len(rows[position][1])
    )


def _is_file_name(cell: str) -> bool:
    return Path(cell).suffix.lower() in IMAGE_SUFFIXES


def _table(path: Path, header: list[str] | None, rows: Rows, image: int) -> Table:
    titles = header or [str(number) for number in range(1, len(rows[0][1]) + 1)]
    rows = [row for row in rows if row[1] != header]
    for line, cells in rows:
        if any(cells[len(titles) :]):
            raise UserError(f"Line {line} of {path} has more cells than the first. Quote a cell that has a separator.")
    columns = [_column(rows, index) for index in range(len(titles))]
    return Table(path, titles, [line for line, _ in rows], columns, image, header is not None)


def _find(header: list[str], titles: "list[str] | tuple[str, ...]") -> int | None:
    own = [plain(cell) for cell in header]
    return next((own.index(plain(title)) for title in titles if plain(title) in own), None)


def _column(rows: Rows, index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for _, cells in rows]


def _parse(text: str, separator: str, path: Path) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"Line {reader.line_num} of {path} is not CSV: {error}.") from None
    return [row for row in rows if any(row[1])]


def _split_at_spaces(text: str) -> Rows:
    """A path may hold spaces, and so may a class name after it."""
    rows = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if match := PATH_THEN_REST.fullmatch(line):
            rest = match[2].split()
            rows.append((number, [match[1], *(rest if any(map(str.isdigit, rest)) else [match[2]])]))
        elif line and not line.startswith("#"):
            rows.append((number, line.split()))
    return rows
