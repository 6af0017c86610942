"""A list's text as a table, whichever separator and header it has."""

import csv
import io
import re
from dataclasses import dataclass, replace
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.readers.locating import DERIVED, Locator
from keras_resnet.data.readers.names import split_of, words
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES
from keras_resnet.errors import UserError

# Titles are compared in lower case and without separators. The best comes first.
PATH_TITLES = ("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "imagename", "photo", "img")
ID_TITLES = ("imageid", "id", "fname", "idcode")
INDEX_TITLES = ("", "unnamed0", "index")
HEAD_ROWS = 50
PATH_THEN_REST = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.+)", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]
# The header, the rows below it, and a column that names images.
Parse = tuple[list[str] | None, Rows, int]


class UnclearTable(UserError):
    """The table names images, and can be read in two ways."""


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


def is_counter(column: list[str]) -> bool:
    return any(column == [str(number + start) for number in range(len(column))] for start in (0, 1))


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?", cell))


def read_table(path: Path, locator: Locator, options: DataOptions) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    spaced = _split_at_spaces(text)
    parses = [*(_parse(text, separator, path) for separator in ",;\t|"), spaced]
    column = options.image_column
    header, rows, image = _by_title(parses, locator, column) or _by_content(path, parses, locator, column)
    if spaced and rows[-1] is spaced[-1]:
        last = len(header) - 1 if header else image + 1
        if header or _is_one_name(path, [cells[last:] for _, cells in rows], options):
            rows = [(line, [*cells[:last], " ".join(cells[last:])]) for line, cells in rows]
    table = _table(path, header, rows, image)
    return table if column else replace(table, image=_image_column(table, locator))


def _by_title(parses: list[Rows], locator: Locator, image_column: str | None) -> Parse | None:
    titles = [image_column] if image_column else [*PATH_TITLES, *ID_TITLES]
    for rows in parses:
        for position, (_, header) in enumerate(rows[:HEAD_ROWS]):
            body = rows[position + 1 :]
            # A title above the table may hold such a word too, but has other cells than the rows below it.
            if len(header) > 1 and body and len(body[-1][1]) > 1:
                for image in (index for title in titles if (index := _find(header, [title])) is not None):
                    if locator.count(_column(body[:HEAD_ROWS], image)):
                        return header, body, image
    return None


def _by_content(path: Path, parses: list[Rows], locator: Locator, image_column: str | None) -> Parse:
    """The image column is the one that names the most images."""

    def best(rows: Rows) -> tuple[int, int, int]:
        head = rows[:HEAD_ROWS]
        width = max((len(cells) for _, cells in head), default=0)
        indices = [int(image_column) - 1] if image_column and image_column.isdigit() else range(width)
        return max(
            ((locator.count(_column(head, index)), min(width, 2), -index) for index in indices), default=(0, 0, 0)
        )

    (found, _, image), rows = max(((best(rows), rows) for rows in parses), key=lambda pair: pair[0][:2])
    if not found and image_column:
        raise UserError(f"{path} has no column {image_column!r} that names images, for --image-column.")
    if not found:
        shown = " | ".join(max(parses, key=lambda rows: len(rows[-1][1]) if rows else 0)[-1][1]) if rows else ""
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
    return header, rows[first:], image


def _image_column(table: Table, locator: Locator) -> int:
    """Where images are numbered, any column of numbers seems to name them."""
    heads = [column[:HEAD_ROWS] for column in table.columns]
    titles = [plain(title) for title in table.titles]
    if titles[table.image] in PATH_TITLES and any(map(_is_file_name, heads[table.image])):
        return table.image
    counts = {
        index: locator.count(head)
        for index, head in enumerate(heads)
        if not (titles[index] in INDEX_TITLES and is_counter(table.columns[index]))
    }
    found = [index for index, count in counts.items() if 2 * count > max(counts.values())]
    for is_better in (
        lambda index: not DERIVED & set(words(table.titles[index])),
        lambda index: any(map(_is_file_name, heads[index])),
        lambda index: titles[index] in (*PATH_TITLES, "imageid"),
    ):
        found = list(filter(is_better, found)) or found
    if not found:
        raise UnclearTable(
            f"Only the row numbers of {table.path} match images. If they are the images' ids, "
            f"give --image-column {table.image + 1}."
        )
    # Ids differ in more rows than a measurement does.
    best, *others = sorted(found, key=lambda index: -len(set(table.columns[index])))
    for other in others:
        rivals = len(set(table.columns[other])) == len(set(table.columns[best])) and counts[other] >= counts[best]
        if rivals and list(map(locator.candidates, heads[best])) != list(map(locator.candidates, heads[other])):
            raise UnclearTable(
                f"The columns {table.titles[best]!r} and {table.titles[other]!r} of {table.path} name different "
                "images. Give --image-column with one of them."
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
    raise UnclearTable(
        f"In {path}, {' '.join(rests[0])!r} could be one class, or a class and a number. "
        "Give --label-separator none for the first, or --label-columns 2 for the second."
    )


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
    """A path may hold spaces."""
    rows = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if match := PATH_THEN_REST.fullmatch(line):
            rows.append((number, [match[1], *match[2].split()]))
        elif line and not line.startswith("#"):
            rows.append((number, line.split()))
    return rows
