"""The labels in a list's cells: one name, several names, or 0/1 columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from keras_resnet.errors import UserError

MARKS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", ""), False),
}
Labels = tuple[str, ...]


def is_marks(column: Sequence[str]) -> bool:
    return any(column) and all(cell.lower() in MARKS for cell in set(column))


def from_marks(names: Sequence[str], columns: Sequence[Sequence[str]]) -> list[Labels | None]:
    """None for a row that was left blank."""
    return [
        tuple(name for name, cell in zip(names, row, strict=True) if MARKS[cell.lower()]) if any(row) else None
        for row in zip(*columns, strict=True)
    ]


def from_names(cells: Sequence[str], separator: str | None) -> list[Labels | None]:
    """None for an empty cell. `separator` is a character, "space", "none", or None to decide from the cells."""
    if all(re.fullmatch(r"\[.*\]", cell) for cell in cells if cell):
        # As pandas writes a list.
        cells, separator = [re.sub(r"[\[\]'\"]", "", cell) or "," if cell else "" for cell in cells], ","
    separator = separator or _separator(set(filter(None, cells)))
    rows = [_parts(cell, separator) for cell in cells]
    spelling = _spellings([name for row in rows for name in row])
    return [
        tuple(dict.fromkeys(map(spelling.__getitem__, row))) if cell else None
        for cell, row in zip(cells, rows, strict=True)
    ]


def _parts(cell: str, separator: str) -> list[str]:
    parts = [cell] if separator == "none" else cell.split(None if separator == "space" else separator)
    return [part.strip() for part in parts if part.strip()]


def _separator(values: set[str]) -> str:
    """Tell `daisy roses` from `golden retriever`: a combination is made of names that other cells use too."""
    for separator in ";", "|", ",", "+", "/", "space":
        sets = {frozenset(_parts(value.casefold(), separator)) for value in values}
        several = [names for names in sets if len(names) > 1]
        if several and separator in (";", "|"):
            return separator
        uses = Counter(name for names in sets for name in names)
        shared = [names for names in several if all(uses[name] > 1 for name in names)]
        combined = [names for names in shared[:500] if any(other < names for other in sets)]
        of_classes = [names for names in several if all(frozenset([name]) in sets for name in names)]
        if combined and (separator == "," or 2 * len(combined) >= min(len(several), 500)):
            return separator
        if of_classes:
            example = next(value for value in values if frozenset(_parts(value.casefold(), separator)) in of_classes)
            raise UserError(
                f"The label {example!r} could be one class, or several labels. "
                f"Give --label-separator none for one class, or --label-separator {separator} for several."
            )
    return "none"


def _spellings(labels: list[str]) -> dict[str, str]:
    """Map each label to its commonest spelling. Single letters keep their case, which may be the class."""
    commonest: dict[str, str] = {}
    spelling = {}
    for label, _ in Counter(labels).most_common():
        name = unicodedata.normalize("NFC", label)
        plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name))).casefold().rstrip(".")
        spelling[label] = commonest.setdefault(name if len(name) == 1 else plain or name, name)
    return spelling
