"""A list of images with their labels, splits and groups, as spreadsheets and data sets write it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.class_names import as_text
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers import label_cells
from keras_resnet.data.readers.label_cells import Labels
from keras_resnet.data.readers.locating import Locator
from keras_resnet.data.readers.names import is_container, split_of
from keras_resnet.data.readers.photos import ImageEntry, from_listing
from keras_resnet.data.readers.tables import ID_TITLES, PATH_TITLES, Table, plain, read_table
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES, files_under, visible
from keras_resnet.errors import UserError

LABEL_TITLES = ("label", "classname", "class", "category", "target", "labels")
# One of these is the label only where no other of them is there.
LIKELY_LABEL_TITLES = ("species", "breed", "diagnosis", "dx", "tags", "classes", "classid", "categoryid", "labelname")
SPLIT_TITLES = ("split", "subset", "set", "partition")
GROUP_TITLES = tuple(
    kind + ending
    for kind in ("patient", "subject", "participant", "group", "lesion")
    for ending in ("id", "number", "no", "nr", "name", "")
    if kind + ending not in ("lesion", "lesionname")
)
INDEX_TITLES = ("", "unnamed0", "index")


@dataclass(frozen=True)
class Listing:
    entries: list[ImageEntry]
    left_out: dict[str, str]
    # Which columns were read, for the log.
    reading: str


def read_list(path: Path, options: DataOptions) -> Dataset:
    locator = Locator(path.parent, lambda: _images_near(path.parent))
    listing = read_listing(read_table(path, locator, options.image_column), locator, options)
    entries, left_out = listing.entries, listing.left_out
    if all(entry.labels is None for entry in entries) and len({entry.path.parent for entry in entries}) > 1:
        entries = [replace(entry, labels=(as_text(entry.path.parent.name),)) for entry in entries]
    left_out |= {entry.name: "no label" for entry in entries if entry.labels is None}
    if not (entries := [entry for entry in entries if entry.labels is not None]):
        raise UserError(f"{path} lists no labelled image.")
    return from_listing(named_by_folders(entries), str(path.resolve()), left_out, [listing.reading])


def _images_near(folder: Path) -> Iterator[Path]:
    """A list in a folder such as `annotations` has its images in one such as `images` beside that."""
    beside = visible(folder.resolve().parent) if is_container(folder.resolve().name) or folder.name == "meta" else []
    folders = [
        folder,
        *(each for each in beside if each.is_dir() and is_container(each.name) and not each.samefile(folder)),
    ]
    return (path for each in folders for path in files_under(each) if path.suffix.lower() in IMAGE_SUFFIXES)


def read_listing(
    table: Table, locator: Locator, options: DataOptions, part: str | None = None, *, labels_needed: bool = True
) -> Listing:
    """`part` is the split that the list's name stands for."""
    split, group = table.find(*SPLIT_TITLES), _group_column(table, options)
    label_columns = _label_columns(table, options, {table.image, split, group}, labels_needed)
    group = None if group in label_columns else group
    rows = [row for row, cell in enumerate(table.columns[table.image]) if cell]
    left_out = {
        f"line {line}": "no path"
        for line, cell in zip(table.lines, table.columns[table.image], strict=True)
        if not cell
    }

    def cells(column: int | None) -> list[str]:
        return ["" if column is None else table.columns[column][row] for row in rows]

    lines, written = [table.lines[row] for row in rows], cells(table.image)
    parts = [part] * len(rows) if split is None else _parts(table.path, lines, cells(split))
    labels: Sequence[Labels | None] = [None] * len(rows)
    if len(label_columns) == 1:
        labels = label_cells.from_names(cells(label_columns[0]), options.label_separator)
    elif label_columns:
        labels = label_cells.from_marks([table.titles[n] for n in label_columns], list(map(cells, label_columns)))
    paths = locator.locate(written, parts, [own[0] if own else "" for own in labels])

    entries: dict[tuple[Path, str], ImageEntry] = {}
    for line, cell, path, *rest in zip(lines, written, paths, labels, parts, cells(group), strict=True):
        # A path stays as it was written, and a bare id gets its file's name.
        spelt_out = len(Path(cell.replace("\\", "/")).parts) >= len(Path(os.path.relpath(path, locator.root)).parts)
        name = cell.replace("\\", "/") if spelt_out and Path(cell).suffix else os.path.relpath(path, locator.root)
        entry = ImageEntry(path, name, *rest)
        if (earlier := entries.setdefault((path, entry.part or ""), entry)).labels != entry.labels:
            found, before = (" ".join(each.labels or ()) for each in (entry, earlier))
            raise UserError(f"Line {line} of {table.path} labels {entry.name} {found!r}, after {before!r}.")
    roles: dict[str, Sequence[int | None]] = {
        "images": [table.image],
        "labels": label_columns,
        "splits": [split],
        "groups": [group],
    }
    read = [
        f"{role} in {', '.join(table.titles[n] for n in columns[:8] if n is not None)}{', ...' * (len(columns) > 8)}"
        for role, columns in roles.items()
        if columns and columns[0] is not None
    ]
    return Listing(
        [entries[key] for key in sorted(entries)], left_out, f"Columns of {table.path.name}: {'; '.join(read)}"
    )


def _parts(path: Path, lines: list[int], cells: list[str]) -> list[str | None]:
    parts = {cell: split_of(cell) for cell in set(cells)}
    for line, cell in zip(lines, cells, strict=True):
        if parts[cell] is None:
            raise UserError(f"Line {line} of {path} has the split {cell!r}. Use train, val or test.")
    return [parts[cell] for cell in cells]


def _group_column(table: Table, options: DataOptions) -> int | None:
    if options.group_column is None:
        found = table.find(*GROUP_TITLES)
        return None if found == table.image else found
    return None if options.group_column.lower() == "none" else table.named(options.group_column, "--group-column")


def _label_columns(table: Table, options: DataOptions, taken: set[int | None], needed: bool) -> list[int]:
    if options.label_columns:
        chosen = [table.named(title, "--label-columns") for title in options.label_columns]
        for index in chosen if len(chosen) > 1 else ():
            if not label_cells.is_marks(table.columns[index]):
                raise UserError(f"Several --label-columns must each hold 0 or 1, and {table.titles[index]!r} does not.")
        return chosen
    if (titled := table.find(*LABEL_TITLES)) is not None:
        return [titled]
    free = [
        index
        for index, title in enumerate(table.titles)
        if index not in taken
        and any(table.columns[index])
        and plain(title) not in INDEX_TITLES + PATH_TITLES + ID_TITLES
    ]
    if not needed:
        # Comments and measurements are no classes.
        free = [index for index in free if 1 < len(set(table.columns[index])) <= len(table.lines) / 2]
    if len(free) < 2 or all(label_cells.is_marks(table.columns[index]) for index in free):
        return free
    likely = [index for index in free if plain(table.titles[index]) in LIKELY_LABEL_TITLES]
    if not table.has_header:
        likely = [index for index in free if not table.columns[index][0].lstrip("-").replace(".", "").isdigit()]
    if len(likely) == 1 or not needed:
        return likely[:1]
    raise UserError(
        f"Which column of {table.path} holds the labels? Give --label-columns with one of "
        f"{', '.join(table.titles[index] for index in free)}, or with several that hold 0 or 1."
    )


def named_by_folders(entries: list[ImageEntry]) -> list[ImageEntry]:
    """Where a text list numbers its classes and each has a folder of its own, the folders give the names."""
    pairs = {(entry.labels, as_text(entry.path.parent.name)) for entry in entries}
    numbered = all(labels and len(labels) == 1 and labels[0].isdigit() for labels, _ in pairs)
    folders = {folder for _, folder in pairs if not (is_container(folder) or split_of(folder))}
    if not (numbered and 1 < len(pairs) == len(folders) == len({labels for labels, _ in pairs})):
        return entries
    return [replace(entry, labels=(as_text(entry.path.parent.name),)) for entry in entries]
