"""Which columns of a table hold its labels, splits and groups, and the labels in their cells."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from keras_resnet.data.dataset import PARTS
from keras_resnet.data.readers.numbers import (
    FEW_NUMBERS,
    are_decimals,
    are_label_lists,
    are_numbers,
    parse_numbers,
    which_task,
)
from keras_resnet.data.readers.paths import SOURCES, is_file_name, mentioned_split, split_of, splits_of, words
from keras_resnet.data.readers.tables import INDEX_TITLES, PATH_TITLES, Table, is_number, plain
from keras_resnet.data.targets import Numbers
from keras_resnet.errors import UserError

LABEL_TITLE = re.compile(r"label|class|categor|target|species|breed|diagnos|^tags$")
SOURCE_TITLE = re.compile(rf"({'|'.join(SOURCES - {'case', 'person'})}|group)(id|number|no|nr|name)?|(case|person)id")
SPLIT_NUMBERS = {str(number): part for number, part in enumerate(PARTS)}
# In a list this short, every image may well have a class of its own.
FEW_ROWS = 4
# An id with fewer values is a site or a camera, which a split can't hold out.
LEAST_GROUPS = 5
UNSURE = {"-1", "-1.0", "-1,0"}
MARKS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "", *UNSURE), False),
}
MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
# Cells that are compared in search of combinations.
MAX_COMBINATIONS = 500
Names = tuple[str, ...]


def is_none(title: str | None) -> bool:
    return (title or "").lower() == "none"


def is_label_title(title: str) -> bool:
    return bool(LABEL_TITLE.search(plain(title)))


def are_equivalent(one: Iterable[object], other: Iterable[object]) -> bool:
    """Whether two columns divide the rows in the same way, as a class's name and its number do."""
    pairs = set(zip(one, other, strict=True))
    return len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})


def group_column(table: Table, *, of_classes: bool = True) -> int | None:
    """By default a patient's column, or else any id that rows share, such as `sender_id`. The coarsest is safest."""
    if table.options.group_column:
        return (
            None if is_none(table.options.group_column) else table.named(table.options.group_column, "--group-column")
        )
    found, labels = [], table.label_columns
    for index, (title, cells) in enumerate(zip(table.titles, table.columns, strict=True)):
        is_source, count = bool(SOURCE_TITLE.fullmatch(plain(title))), len(set(cells))
        is_id = words(title)[1:][-1:] == ["id"] and LEAST_GROUPS <= count < len(cells) and not is_label_title(title)
        # A column that the classes determine is only a coarser class. A weight may well determine its animal.
        rows = list(zip(cells, *(table.columns[n] for n in labels), strict=True))
        follows_labels = of_classes and len(set(rows)) == len({row[1:] for row in rows})
        if index not in (table.image, *labels) and (is_source or (is_id and not follows_labels)):
            found.append((not is_source, count, index))
    return min(found)[2] if found else None


def split_column(table: Table) -> int | None:
    if table.options.split_column:
        return (
            None if is_none(table.options.split_column) else table.named(table.options.split_column, "--split-column")
        )
    labels = {table.find(title) for title in table.options.label_columns or filter(is_label_title, table.titles)}
    if (titled := table.find("split", "subset", "set")) not in labels | {None}:
        return titled
    for index, title in enumerate(table.titles):
        values = set(table.columns[index])
        named = all(map(split_of, values)) and (len(values) > 1 or plain(title) in ("partition", "dataset"))
        numbered = plain(title) == "partition" and values <= SPLIT_NUMBERS.keys()
        if index not in labels | {table.image} and (named or numbered or _is_split_mark(table, index)):
            return index
    return None


def _is_split_mark(table: Table, index: int) -> bool:
    """A column such as `is_valid`. Beside `is_bus`, `is_train` is a class."""
    asked = [mentioned_split(title) if words(title)[:1] == ["is"] else "" for title in table.titles]
    is_class = asked[index] == "train" and None in asked
    return bool(asked[index]) and not is_class and is_marks(table.columns[index])


def parts(table: Table) -> list[str | None]:
    """Each row's split, which is the table's own where no column gives it."""
    if (index := split_column(table)) is None:
        return [table.part] * len(table.lines)
    title, cells = table.titles[index], table.columns[index]
    values = set(cells)
    found = splits_of(values)
    if (marked := mentioned_split(title)) and is_marks(cells):
        other = "test" if marked == "train" else "train"
        found = {cell: marked if MARKS[cell.lower()] else other for cell in values}
    elif values <= SPLIT_NUMBERS.keys():
        if not table.options.split_column:
            raise UserError(
                f"The column {title!r} of {table.path} could number splits or folds. Give --split-column {title} if "
                "0, 1 and 2 are train, val and test, or --split-column none to ignore it."
            )
        found = SPLIT_NUMBERS
    for line, cell in zip(table.lines, cells, strict=True):
        if cell not in found:
            raise UserError(
                f"Line {line} of {table.path} has the split {cell!r}. Use train, val or test, "
                "or give --split-column none to ignore the column."
            )
    return [found[cell] for cell in cells]


def possible_labels(table: Table, taken: Collection[int] = ()) -> list[int]:
    """The columns that could be labels, those with a label's title first. Ids and captions can't."""
    others = {*taken, table.image, split_column(table), table.find(table.options.group_column or "\0")}
    likely, unlikely = list[int](), list[int]()
    for index, (title, cells) in enumerate(zip(table.titles, table.columns, strict=True)):
        if index in others or not any(cells) or plain(title) in INDEX_TITLES + PATH_TITLES:
            continue
        count, is_titled = len(set(cells)), is_label_title(title)
        if is_file_name(cells[0]) or plain(title) == "group" or not (count > 1 or is_titled or cells[0] in ("0", "1")):
            unlikely.append(index)
        elif is_titled or _is_measurement(table, index) or count <= max(FEW_ROWS, 0.9 * len(cells)):
            likely += [] if SOURCE_TITLE.fullmatch(plain(title)) else [index]

    def rank(n: int) -> tuple[bool, ...]:
        title = table.titles[n]
        return plain(title) not in ("label", "labels"), not is_label_title(title), is_number(table.columns[n][0])

    return sorted(likely or unlikely, key=rank)


def naming(table: Table, possible: Sequence[int], classes: Collection[str]) -> list[int]:
    """The column whose cells are mostly these classes, or else the 0/1 columns that are titled with them."""
    if len(titled := sorted(n for n in possible if table.titles[n] in classes)) > 1:
        return titled
    return [n for n in possible if 2 * sum(cell in classes for cell in table.columns[n]) > len(table.lines)][:1]


def label_columns(table: Table, classes: Collection[str], taken: Collection[int] = ()) -> list[int]:
    """`classes` are those of a model, which settle a choice that the table leaves open."""
    if table.options.label_columns:
        return [table.named(title, "--label-columns") for title in table.options.label_columns if not is_none(title)]
    possible = possible_labels(table, taken)
    if not possible:
        return []
    first, titled = possible[0], [n for n in possible if is_label_title(table.titles[n])]
    marks = [n for n in possible if is_marks(table.columns[n])]
    numeric = [n for n in possible if _is_measurement(table, n)]
    if table.options.task == "regress" and numeric:
        if known := [n for n in numeric if table.titles[n] in classes]:
            return sorted(known)
        possible, first, titled = numeric, numeric[0], [n for n in titled if n in numeric]
    # `label` beside other columns of 0/1 or of decimals is not one of several, but `class_a` beside `class_b` is.
    alike = marks == possible or all(are_decimals(filled(table.columns[n])) for n in possible)
    if alike and len(titled) != 1 and plain(table.titles[first]) not in ("label", "labels"):
        return sorted(possible)
    # Only the title `label` is plain enough to pass over a column such as `site`.
    rivals = titled if plain(table.titles[first]) in ("label", "labels") else possible
    if all(n == first or (n not in numeric and are_equivalent(table.columns[first], table.columns[n])) for n in rivals):
        return [first]
    if known := naming(table, possible, classes):
        return known
    several = [table.titles[n] for n in sorted(numeric or marks)]
    raise UserError(
        f"Which column of {table.path} holds the labels? Give --label-columns with one of "
        f"{', '.join(table.titles[n] for n in sorted(possible))}"
        + (f", or with several, as in {','.join(several)}." if len(several) > 1 else ".")
    )


def _is_measurement(table: Table, index: int) -> bool:
    cells = filled(table.columns[index])
    if table.options.task == "regress":
        return are_numbers(cells) and words(table.titles[index])[-1:] != ["id"]
    return not table.options.task and are_decimals(cells)


def hold_numbers(table: Table, classes: Collection[str]) -> bool:
    """Whether the label columns are numbers to predict. The user, or a model's `classes`, may say they are not."""
    options, chosen = table.options, [filled(table.columns[index]) for index in table.label_columns]
    undecided = not (options.task or options.label_separator or all(cells <= {*classes} for cells in chosen))
    if chosen and (options.task == "regress" or (undecided and any(map(are_decimals, chosen)))):
        return True
    for title, cells in zip(table.label_titles, chosen, strict=True):
        where = f"The column {title!r} of {table.path}"
        if cells and all(map(is_file_name, cells)):
            raise UserError(f"{where} names masks, such as {min(cells)}. Segmentation can't be trained yet.")
        if undecided and len(cells) > FEW_NUMBERS and are_numbers(cells) and not are_label_lists(cells):
            numbers = list(parse_numbers(cells, where).values())
            # Class numbers leave few gaps, and stand under a label's title or none.
            if max(numbers) - min(numbers) >= 2 * len(numbers) or (table.has_header and not is_label_title(title)):
                raise UserError(which_task(f"{where} holds", numbers))
        if len(chosen) > 1 and cells and not is_marks(list(cells)):
            raise UserError(
                f"Several --label-columns must each hold 0 or 1, and {title!r} does not. "
                "If they are numbers to predict, give --task regress."
            )
    return False


def from_numbers(table: Table, names: Sequence[str]) -> list[Numbers | None]:
    """Each row's values under these targets, or None if it has none. A list with other titles goes by position."""
    own = {name: index for name in names if (index := table.find(name)) in table.label_columns and index is not None}
    if not own and len(names) == len(table.label_columns):
        own = dict(zip(names, table.label_columns, strict=True))
    rows = [[math.nan] * len(names) for _ in table.lines]
    for name, index in own.items():
        cells = table.columns[index]
        values = parse_numbers(filled(cells), f"The column {table.titles[index]!r} of {table.path}")
        for row, cell in zip(rows, cells, strict=True):
            row[names.index(name)] = values.get(cell, math.nan)
    return [each if each.values else None for each in map(Numbers.of, rows)]


# A cell holds one name, several names, or a mark such as 0 or 1.


def filled(cells: Iterable[str]) -> set[str]:
    return set(cells) - MISSING - {""}


def is_marks(column: Sequence[str]) -> bool:
    return any(column) and all(cell.lower() in MARKS for cell in set(column))


def from_marks(names: Sequence[str], columns: Sequence[Sequence[str]]) -> tuple[list[Names | None], list[Names]]:
    """Each row's labels, and those that it is unsure of.

    A blank row is None, for not filled in, where all other rows write their zeros. -1 is unsure, unless the cells
    have no other way to say no.
    """
    rows = [[cell.lower() for cell in row] for row in zip(*columns, strict=True)]
    written = {cell for row in rows if any(row) for cell in row}
    unsure = UNSURE if any(MARKS[cell] is False for cell in written - UNSURE) else set()
    labels = [
        tuple(name for name, cell in zip(names, row, strict=True) if MARKS[cell]) if any(row) or "" in written else None
        for row in rows
    ]
    return labels, [tuple(name for name, cell in zip(names, row, strict=True) if cell in unsure) for row in rows]


def from_names(cells: Sequence[str], separator: str) -> list[Names | None]:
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
    others = filled(cells)
    return MISSING - {"NA"} if others and all(re.fullmatch("[A-Z]{2}", cell) for cell in others) else MISSING


def _are_python_lists(cells: Iterable[str]) -> bool:
    values = filled(cells)
    return bool(values) and all(re.fullmatch(r"\[.*\]", cell) for cell in values)


def _parts(cell: str, separator: str) -> list[str]:
    parts = [cell] if separator == "none" else cell.split(None if separator == "space" else separator)
    return [part.strip() for part in parts if part.strip()]


def find_separator(cells: Iterable[str], title: str) -> str:
    """What stands between several labels in the cells of the column with this title, or "none"."""
    values = sorted(filled(cells))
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
