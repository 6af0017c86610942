"""Which columns of a table hold its labels, splits and groups."""

from collections.abc import Sequence

from keras_resnet.config.data import DataOptions
from keras_resnet.data.dataset import PARTS
from keras_resnet.data.readers import label_cells
from keras_resnet.data.readers.names import mentioned_split, split_of, splits_of, words
from keras_resnet.data.readers.tables import (
    ID_TITLES,
    INDEX_TITLES,
    PATH_TITLES,
    Table,
    is_counter,
    is_number,
    plain,
)
from keras_resnet.errors import UserError

LABEL_TITLES = ("label", "classname", "class", "category", "target", "labels")
# One of these is the label only where no other of them is there.
LIKELY_LABEL_TITLES = ("species", "breed", "diagnosis", "dx", "tags", "classes", "classid", "categoryid", "labelname")
SPLIT_TITLES = ("split", "subset", "set")
SPLIT_NUMBERS = {str(number): part for number, part in enumerate(PARTS)}
GROUP_TITLES = tuple(
    kind + ending
    for kind in ("patient", "subject", "participant", "group", "lesion", "case")
    for ending in ("id", "number", "no", "nr", "name", "")
    if kind + ending not in ("lesion", "lesionname", "case", "casename")
)
# In a list this short, every image may well have a class of its own.
FEW_ROWS = 4


def named_columns(options: DataOptions) -> list[str]:
    """The titles that the user has given."""
    optional = [title for title in (options.split_column, options.group_column) if title and title.lower() != "none"]
    return [*filter(None, [options.image_column]), *(options.label_columns or ()), *optional]


def group_column(table: Table, options: DataOptions) -> int | None:
    if options.group_column is None:
        found = table.find(*GROUP_TITLES)
        return None if found == table.image else found
    return None if options.group_column.lower() == "none" else table.named(options.group_column, "--group-column")


def split_column(table: Table, options: DataOptions) -> int | None:
    if options.split_column:
        return None if options.split_column.lower() == "none" else table.named(options.split_column, "--split-column")
    labels = {table.find(title) for title in options.label_columns or LABEL_TITLES}
    if (titled := table.find(*SPLIT_TITLES)) not in labels | {None}:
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


def parts(table: Table, index: int, rows: Sequence[int], options: DataOptions) -> list[str | None]:
    """The split of each of these rows."""
    title, cells = table.titles[index], [table.columns[index][row] for row in rows]
    values = set(cells)
    found = splits_of(values) if len(values) < 100 else {}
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
    for row, cell in zip(rows, cells, strict=True):
        if cell not in found:
            raise UserError(
                f"Line {table.lines[row]} of {table.path} has the split {cell!r}. Use train, val or test, "
                "or give --split-column none to ignore the column."
            )
    return [found[cell] for cell in cells]


def label_columns(table: Table, options: DataOptions, *, needed: bool = True) -> list[int]:
    """Unless labels are `needed`, a table with several columns that could hold them has none."""
    if options.label_columns:
        chosen = [table.named(title, "--label-columns") for title in options.label_columns]
        for index in chosen if len(chosen) > 1 else ():
            if any(table.columns[index]) and not label_cells.is_marks(table.columns[index]):
                raise UserError(f"Several --label-columns must each hold 0 or 1, and {table.titles[index]!r} does not.")
        return chosen
    if (titled := table.find(*LABEL_TITLES)) is not None:
        return [titled]
    taken = {table.image, split_column(table, options), group_column(table, options)}
    free = [
        index
        for index, title in enumerate(table.titles)
        if index not in taken
        and any(table.columns[index])
        and plain(title) not in INDEX_TITLES + PATH_TITLES + ID_TITLES
    ]
    if len(free) == 1:
        return [] if _describes_each_image(table, free[0]) else free
    if all(label_cells.is_marks(table.columns[index]) for index in free):
        return free
    likely = [index for index in free if plain(table.titles[index]) in LIKELY_LABEL_TITLES]
    if not table.has_header:
        likely = [index for index in free if not is_number(table.columns[index][0])]
    if len(likely) == 1 or not needed:
        return likely[:1]
    raise UserError(
        f"Which column of {table.path} holds the labels? Give --label-columns with one of "
        f"{', '.join(table.titles[index] for index in free)}, or with several that hold 0 or 1."
    )


def _describes_each_image(table: Table, index: int) -> bool:
    """Captions, measurements and row numbers are no classes."""
    cells = table.columns[index]
    if len(cells) <= FEW_ROWS or plain(table.titles[index]) in LIKELY_LABEL_TITLES:
        return False
    return len(set(cells)) > 0.9 * len(cells) if table.has_header else is_counter(cells)


def spare_label_columns(table: Table, options: DataOptions) -> list[int]:
    """Where nothing else labels the images, an `id` or `group` that several of them share does."""
    for index in table.find("id"), None if options.group_column else table.find("group"):
        if index is not None and index != table.image and 1 < len(set(table.columns[index])) < len(table.lines):
            return [index]
    return []


def separator(chosen: Sequence[tuple[Table, list[int]]], options: DataOptions) -> str:
    """One separator for all the tables of a data set, each given with its label columns."""
    single = [(table.titles[own[0]], table.columns[own[0]]) for table, own in chosen if len(own) == 1]
    if options.label_separator or not single:
        return options.label_separator or "none"
    return label_cells.find_separator((cell for _, cells in single for cell in cells), single[0][0])
