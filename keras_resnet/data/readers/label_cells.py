"""The labels in a list's cells: one name, several names, or 0/1 columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from keras_resnet.errors import UserError

UNSURE = {"-1", "-1.0", "-1,0"}
MARKS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "", *UNSURE), False),
}
MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
# Cells that are compared in search of combinations.
MAX_COMBINATIONS = 500
Labels = tuple[str, ...]


def is_marks(column: Sequence[str]) -> bool:
    return any(column) and all(cell.lower() in MARKS for cell in set(column))


def from_marks(names: Sequence[str], columns: Sequence[Sequence[str]]) -> tuple[list[Labels | None], list[Labels]]:
    """Each row's labels, and those that it is unsure of.

    A blank row is None, for not filled in, where all other rows write their zeros. -1 is unsure, unless the cells
    have no other way to say no.
    """
    rows = [[cell.lower() for cell in row] for row in zip(*columns, strict=True)]
    filled = {cell for row in rows if any(row) for cell in row}
    unsure = UNSURE if any(MARKS[cell] is False for cell in filled - UNSURE) else set()
    labels = [
        tuple(name for name, cell in zip(names, row, strict=True) if MARKS[cell]) if any(row) or "" in filled else None
        for row in rows
    ]
    return labels, [tuple(name for name, cell in zip(names, row, strict=True) if cell in unsure) for row in rows]


def from_names(cells: Sequence[str], separator: str) -> list[Labels | None]:
    """`separator` is a character, "space" or "none".

    None for a cell that says NA, or -1 beside other classes. An empty cell is None too, unless cells hold several
    labels: then it has none.
    """
    missing = _missing_values(cells) | ({""} if separator == "none" or not any(cells) else set())
    others = set(cells) - missing - UNSURE
    missing |= UNSURE if len(others) > 1 and not any(cell.startswith("-") for cell in others) else set()
    if _are_python_lists(cells) and separator != "none":
        cells = [re.sub(r"[\[\]'\"]", "", cell) for cell in cells]
    rows = [None if cell in missing else _parts(cell, separator) for cell in cells]
    spelling = spellings([name for row in rows for name in row or ()])
    return [None if row is None else tuple(dict.fromkeys(map(spelling.__getitem__, row))) for row in rows]


def without_missing(cells: Sequence[str]) -> list[str]:
    missing = _missing_values(cells)
    return ["" if cell in missing else cell for cell in cells]


def _missing_values(cells: Iterable[str]) -> set[str]:
    """Among codes such as EU and SA, NA is one more."""
    others = set(cells) - MISSING - {""}
    return MISSING - {"NA"} if others and all(re.fullmatch("[A-Z]{2}", cell) for cell in others) else MISSING


def _are_python_lists(cells: Iterable[str]) -> bool:
    values = set(cells) - MISSING - {""}
    return bool(values) and all(re.fullmatch(r"\[.*\]", cell) for cell in values)


def _parts(cell: str, separator: str) -> list[str]:
    parts = [cell] if separator == "none" else cell.split(None if separator == "space" else separator)
    return [part.strip() for part in parts if part.strip()]


def find_separator(cells: Iterable[str], title: str) -> str:
    """What stands between several labels in the cells of the column with this title, or "none"."""
    values = sorted(set(cells) - MISSING - {""})
    if _are_python_lists(values):
        return ","
    for separator in ";", "|", ",", "+", "/", "space":
        rows = {value: _parts(value.casefold(), separator) for value in values}
        several = [value for value, names in rows.items() if len(set(names)) > 1]
        if not several:
            continue
        verdict = separator in (";", "|") or _are_combinations(list(rows.values()), separator, title)
        if verdict is None:
            raise UserError(
                f"The label {several[0]!r} could be one class, or several labels. "
                f"Give --label-separator none for one class, or --label-separator {separator} for several."
            )
        if verdict:
            return separator
    return "none"


def _are_combinations(rows: list[list[str]], separator: str, title: str) -> bool | None:
    """Tell `daisy roses` from `tomato late blight`. None where the evidence is weak."""
    sets = set(map(frozenset, rows))
    several = sorted((names for names in sets if len(names) > 1), key=sorted)[:MAX_COMBINATIONS]
    uses = Counter(name for names in sets for name in names)
    of_classes = sum(all(frozenset([name]) in sets for name in names) for names in several)
    # Made of names that other cells use too, and adding to another cell.
    extended = sum(all(uses[name] > 1 for name in names) and any(other < names for other in sets) for names in several)
    if (of_classes > 1 and 2 * of_classes > len(several)) or (extended and separator == ","):
        return True
    if 2 * extended >= len(several):
        # Class names share words too. Tags combine in far more ways than there are tags, and are often sorted.
        if title.lower() == "tags" or (len(sets) >= 2 * len(uses) and len(set(map(len, sets))) > 3):
            return True
        if len(sets) > len(uses) or len(sets) < len(set(map(tuple, rows))) or all(row == sorted(row) for row in rows):
            return None
    return None if of_classes else False


def spellings(labels: list[str]) -> dict[str, str]:
    """Map each label to its commonest spelling. Single letters keep their case, which may be the class."""
    commonest: dict[str, str] = {}
    spelling = {}
    counts = Counter(labels)
    for label in sorted(counts, key=lambda label: (-counts[label], not label.isprintable())):
        # pandas writes 1 as 1.0 in a column with gaps.
        whole = re.fullmatch(r"(-?\d+)\.0", label)
        name = whole[1] if whole and whole[1] in counts else unicodedata.normalize("NFC", label)
        plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name))).casefold().rstrip(".")
        spelling[label] = commonest.setdefault(name if len(name) == 1 else plain or name, name)
    return spelling
