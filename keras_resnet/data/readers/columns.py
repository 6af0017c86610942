"""Which columns of a table hold its labels, splits and groups."""

import re
from collections.abc import Collection, Iterable, Sequence

from keras_resnet.config.data import DataOptions
from keras_resnet.data.dataset import PARTS
from keras_resnet.data.readers import label_cells
from keras_resnet.data.readers.names import SOURCES, mentioned_split, split_of, splits_of, words
from keras_resnet.data.readers.tables import INDEX_TITLES, PATH_TITLES, Table, is_file_name, is_number, plain
from keras_resnet.errors import UserError

LABEL_TITLE = re.compile(r"label|class|categor|target|species|breed|diagnos|^tags$")
SOURCE_TITLE = re.compile(rf"({'|'.join(SOURCES - {'case', 'person'})}|group)(id|number|no|nr|name)?|(case|person)id")
SPLIT_NUMBERS = {str(number): part for number, part in enumerate(PARTS)}
# In a list this short, every image may well have a class of its own.
FEW_ROWS = 4
# An id with fewer values is a site or a camera, which a split can't hold out. More whole numbers may be measurements.
LEAST_GROUPS, FEW_NUMBERS = 5, 10


def is_none(title: str | None) -> bool:
    return (title or "").lower() == "none"


def is_label_title(title: str) -> bool:
    return bool(LABEL_TITLE.search(plain(title)))


def are_equivalent(one: Iterable[object], other: Iterable[object]) -> bool:
    """Whether two columns divide the rows in the same way, as a class's name and its number do."""
    pairs = set(zip(one, other, strict=True))
    return len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})


def group_column(table: Table, options: DataOptions, labels: Sequence[int]) -> int | None:
    """By default a patient's column, or else any id that rows share, such as `sender_id`. The coarsest is safest."""
    if options.group_column:
        return None if is_none(options.group_column) else table.named(options.group_column, "--group-column")
    found = []
    for index, (title, cells) in enumerate(zip(table.titles, table.columns, strict=True)):
        is_source, count = bool(SOURCE_TITLE.fullmatch(plain(title))), len(set(cells))
        is_id = words(title)[1:][-1:] == ["id"] and LEAST_GROUPS <= count < len(cells) and not is_label_title(title)
        # A column that the labels determine is only a coarser class.
        rows = list(zip(cells, *(table.columns[n] for n in labels), strict=True))
        follows_labels = len(set(rows)) == len({row[1:] for row in rows})
        if index not in (table.image, *labels) and (is_source or (is_id and not follows_labels)):
            found.append((not is_source, count, index))
    return min(found)[2] if found else None


def split_column(table: Table, options: DataOptions) -> int | None:
    if options.split_column:
        return None if is_none(options.split_column) else table.named(options.split_column, "--split-column")
    labels = {table.find(title) for title in options.label_columns or filter(is_label_title, table.titles)}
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
    return bool(asked[index]) and not is_class and label_cells.is_marks(table.columns[index])


def parts(table: Table, options: DataOptions, usual: str | None) -> list[str | None]:
    """Each row's split, which is the `usual` one where no column gives it."""
    if (index := split_column(table, options)) is None:
        return [usual] * len(table.lines)
    title, cells = table.titles[index], table.columns[index]
    values = set(cells)
    found = splits_of(values)
    if (marked := mentioned_split(title)) and label_cells.is_marks(cells):
        other = "test" if marked == "train" else "train"
        found = {cell: marked if label_cells.MARKS[cell.lower()] else other for cell in values}
    elif values <= SPLIT_NUMBERS.keys():
        if not options.split_column:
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


def possible_labels(table: Table, options: DataOptions, taken: Collection[int] = ()) -> list[int]:
    """The columns that could be labels, those with a label's title first. Ids and captions can't."""
    others = {*taken, table.image, split_column(table, options), table.find(options.group_column or "\0")}
    likely, unlikely = list[int](), list[int]()
    for index, (title, cells) in enumerate(zip(table.titles, table.columns, strict=True)):
        if index in others or not any(cells) or plain(title) in INDEX_TITLES + PATH_TITLES:
            continue
        count, is_titled = len(set(cells)), is_label_title(title)
        if is_file_name(cells[0]) or plain(title) == "group" or not (count > 1 or is_titled or cells[0] in ("0", "1")):
            unlikely.append(index)
        elif is_titled or has_decimals(cells) or count <= max(FEW_ROWS, 0.9 * len(cells)):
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


def label_columns(
    table: Table, options: DataOptions, classes: Collection[str], taken: Collection[int] = ()
) -> list[int]:
    """`classes` are those of a model, which settle a choice that the table leaves open."""
    if options.label_columns:
        return [table.named(title, "--label-columns") for title in options.label_columns if not is_none(title)]
    possible = possible_labels(table, options, taken)
    if not possible:
        return []
    first, titled = possible[0], [n for n in possible if is_label_title(table.titles[n])]
    marks = [n for n in possible if label_cells.is_marks(table.columns[n])]
    # `label` beside other 0/1 columns is not one of several, but `class_a` beside `class_b` is.
    if marks == possible and len(titled) != 1 and plain(table.titles[first]) not in ("label", "labels"):
        return sorted(marks)
    # Only the title `label` is plain enough to pass over a column such as `site`.
    rivals = titled if plain(table.titles[first]) in ("label", "labels") else possible
    if all(are_equivalent(table.columns[first], table.columns[other]) for other in rivals):
        return [first]
    if known := naming(table, possible, classes):
        return known
    several = [table.titles[n] for n in sorted(marks)]
    raise UserError(
        f"Which column of {table.path} holds the labels? Give --label-columns with one of "
        f"{', '.join(table.titles[n] for n in sorted(possible))}"
        + (f", or with several that hold 0 or 1, as in {','.join(several)}." if len(several) > 1 else ".")
    )


def has_decimals(cells: Iterable[str]) -> bool:
    values = set(cells) - label_cells.MISSING - {""}
    return all(map(is_number, values)) and any(not float(cell.replace(",", ".")).is_integer() for cell in values)


def check_are_classes(table: Table, chosen: Sequence[int], options: DataOptions, classes: Collection[str]) -> None:
    """Refuse labels that are masks or measurements, unless the user or a model says that they are classes."""
    for index in chosen:
        title, cells = table.titles[index], table.columns[index]
        values, where = set(cells) - label_cells.MISSING - {""}, f"The column {title!r} of {table.path}"
        if values and all(map(is_file_name, values)):
            raise UserError(f"{where} names masks, such as {min(values)}. Segmentation can't be trained yet.")
        numeric = bool(values) and all(map(is_number, values))
        if numeric and not (
            label_cells.is_marks(cells) or options.task or options.label_separator or values <= {*classes}
        ):
            numbers = sorted(float(cell.replace(",", ".")) for cell in values)
            # Class numbers leave few gaps, and stand under a label's title or none.
            are_ids = numbers[-1] - numbers[0] < 2 * len(numbers) and (is_label_title(title) or not table.has_header)
            if has_decimals(cells) or (len(numbers) > FEW_NUMBERS and not are_ids):
                raise UserError(
                    f"{where} holds numbers from {numbers[0]:g} to {numbers[-1]:g}. Predicting numbers is regression, "
                    f"which can't be trained yet. If they are {len(numbers)} classes, give --task classify."
                )
        if len(chosen) > 1 and any(cells) and not label_cells.is_marks(cells):
            raise UserError(f"Several --label-columns must each hold 0 or 1, and {title!r} does not.")
