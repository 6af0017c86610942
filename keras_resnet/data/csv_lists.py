"""A CSV list of image paths and labels, as spreadsheets and people write it."""

import csv
import functools
import io
import re
import unicodedata
from collections import Counter
from pathlib import Path, PureWindowsPath

from keras_resnet.data.class_names import match_name
from keras_resnet.data.dataset import SPLIT_NAMES, Dataset
from keras_resnet.data.photos import Listed, from_listing
from keras_resnet.errors import UserError

# Each column's accepted titles, best first, in lower case and without separators.
TITLES = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "imagename", "photo", "img"),
    "label": ("label", "classname", "class", "category", "target", "labels"),
    "split": ("split", "subset", "set"),
}

Rows = list[tuple[int, list[str]]]


def read_csv(path: Path) -> Dataset:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    finder = _Finder(path.parent)
    columns, width, rows = _table(text, path, finder)

    listed: dict[tuple[Path, str], Listed] = {}
    left_out = {}
    spelling = _spellings([cells[columns["label"]] for _, cells in rows if len(cells) > columns["label"]])
    for line, cells in rows:
        if any(cells[width:]):
            raise UserError(f"Line {line} of {path} has more cells than the header. Quote a cell that has a separator.")
        row = {role: cells[index] if index < len(cells) else "" for role, index in columns.items()}
        if not (row["path"] and row["label"]):
            left_out[f"line {line}"] = "no label" if row["path"] else "no path"
            continue
        part = SPLIT_NAMES.get(row.get("split", "train").lower())
        if part is None:
            raise UserError(f"Line {line} of {path} has the split {row['split']!r}. Use train, val or test.")
        entry = Listed(finder.find(row["path"]), row["path"].replace("\\", "/"), spelling[row["label"]], part)
        if (earlier := listed.setdefault((entry.path, part), entry)).label != entry.label:
            raise UserError(f"Line {line} of {path} labels {entry.name} {entry.label!r}, after {earlier.label!r}.")
    if not listed:
        raise UserError(f"{path} lists no labelled image.")
    return from_listing([listed[key] for key in sorted(listed)], str(path.resolve()), left_out)


def _table(text: str, path: Path, finder: "_Finder") -> tuple[dict[str, int], int, Rows]:
    """The columns' positions, the table's width and its rows, under whichever separator shows a header."""
    readings = []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise UserError(f"Line {reader.line_num} of {path} is not CSV: {error}.") from None
        rows = [row for row in rows if any(row[1])]
        readings.append(rows)
        for position, (_, header) in enumerate(rows[:50]):
            titles = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
            columns = {
                role: titles.index(known[0])
                for role, accepted in TITLES.items()
                if (known := [title for title in accepted if title in titles])
            }
            if {"path", "label"} <= columns.keys():
                return columns, len(header), [row for row in rows[position + 1 :] if row[1] != header]
    for rows in readings:
        if rows and len(rows[0][1]) == 2 and finder.find(rows[0][1][0]).is_file():
            return {"path": 0, "label": 1}, 2, rows
    raise UserError(f"{path} needs a header with the columns `path` and `label`, and optionally `split`.")


def _spellings(labels: list[str]) -> dict[str, str]:
    """Map each label to its commonest spelling. Single letters keep their case, which may be the class."""
    commonest: dict[str, str] = {}
    spelling = {}
    for label, _ in Counter(labels).most_common():
        name = unicodedata.normalize("NFC", label)
        plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name))).casefold().rstrip(".")
        spelling[label] = commonest.setdefault(name if len(name) == 1 else plain or name, name)
    return spelling


class _Finder:
    """Finds the file that a cell means, also where the list was written on Windows."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.names_in = functools.cache(lambda folder: [p.name for p in folder.iterdir()] if folder.is_dir() else [])

    def find(self, cell: str) -> Path:
        if (self.root / cell).is_file():
            return self.root / cell
        written = PureWindowsPath(cell)
        # An absolute path from another machine: the longest ending that exists here.
        for start in range(1, len(written.parts)) if written.anchor else [0]:
            path = self.root
            for name in written.parts[start:]:
                path /= name if (path / name).exists() else match_name(name, self.names_in(path)) or name
            if path.is_file():
                return path
        return self.root / cell
