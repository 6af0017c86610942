"""A list of images with their labels, splits and groups, as spreadsheets and data sets write it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.class_names import as_text
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers import columns, label_cells
from keras_resnet.data.readers.groups import grouped_by_folders
from keras_resnet.data.readers.label_cells import Labels
from keras_resnet.data.readers.locating import Locator
from keras_resnet.data.readers.names import is_container, split_of
from keras_resnet.data.readers.photos import ImageEntry, from_listing
from keras_resnet.data.readers.tables import Table, read_table
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES, files_under, visible
from keras_resnet.errors import UserError


@dataclass(frozen=True)
class Listing:
    entries: list[ImageEntry]
    left_out: dict[str, str]
    # Which columns were read, for the log.
    reading: str
    # The titles of its 0/1 columns.
    order: list[str]

    @property
    def has_labels(self) -> bool:
        return any(entry.labels is not None for entry in self.entries)


def read_list(path: Path, options: DataOptions) -> Dataset:
    locator = Locator(path.parent, lambda: _images_near(path.parent))
    table = read_table(path, locator, options)

    def read(chosen: list[int]) -> Listing:
        return read_listing(table, locator, options, chosen, columns.separator([(table, chosen)], options))

    listing = read(columns.label_columns(table, options))
    entries = listing.entries
    if not listing.has_labels:
        folders = {entry.path.parent.name for entry in entries}
        if len(folders) > 1 and not all(is_container(name) or split_of(name) for name in folders):
            entries = [replace(entry, labels=(as_text(entry.path.parent.name),)) for entry in entries]
        elif spare := columns.spare_label_columns(table, options):
            listing = read(spare)
            entries = listing.entries
    left_out = listing.left_out | {entry.name: "no label" for entry in entries if entry.labels is None}
    if not (entries := [entry for entry in entries if entry.labels is not None]):
        raise UserError(
            f"{path} lists no labelled image. If one of {', '.join(table.titles)} holds the labels, "
            "name it with --label-columns."
        )
    notes = [listing.reading]
    entries = grouped_by_folders(named_by_folders(entries), path.parent, options, notes)
    return from_listing(entries, str(path.resolve()), left_out, notes, listing.order)


def _images_near(folder: Path) -> Iterator[Path]:
    """A list in a folder such as `annotations` has its images in one such as `images` beside that."""
    beside = visible(folder.resolve().parent) if is_container(folder.resolve().name) or folder.name == "meta" else []
    folders = [
        folder,
        *(each for each in beside if each.is_dir() and is_container(each.name) and not each.samefile(folder)),
    ]
    return (path for each in folders for path in files_under(each) if path.suffix.lower() in IMAGE_SUFFIXES)


def read_listing(
    table: Table,
    locator: Locator,
    options: DataOptions,
    label_columns: list[int],
    separator: str,
    part: str | None = None,
) -> Listing:
    """`part` is the split that the list's name stands for."""
    split, group = columns.split_column(table, options), columns.group_column(table, options)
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
    parts = [part] * len(rows) if split is None else columns.parts(table, split, rows, options)
    labels: Sequence[Labels | None] = [None] * len(rows)
    marks = [table.titles[n] for n in label_columns] if len(label_columns) > 1 else []
    if marks:
        labels = label_cells.from_marks(marks, list(map(cells, label_columns)))
    elif label_columns:
        labels = label_cells.from_names(cells(label_columns[0]), separator)
    no_group = label_cells.missing_values(cells(group))
    groups = ["" if cell in no_group else cell for cell in cells(group)]
    paths = locator.locate(written, parts, [own[0] if own else "" for own in labels])

    entries: dict[tuple[Path, str], ImageEntry] = {}
    for line, cell, path, *rest in zip(lines, written, paths, labels, parts, groups, strict=True):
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
        f"{role} in {', '.join(table.titles[n] for n in chosen[:8] if n is not None)}{', ...' * (len(chosen) > 8)}"
        for role, chosen in roles.items()
        if chosen and chosen[0] is not None
    ]
    read += ["no labels"] * (not label_columns) + [f"all of the split {part}"] * bool(part and split is None)
    reading = f"Columns of {table.path.name}: {'; '.join(read)}"
    return Listing([entries[key] for key in sorted(entries)], left_out, reading, marks)


def named_by_folders(entries: list[ImageEntry]) -> list[ImageEntry]:
    """Where a text list numbers its classes and each has a folder of its own, the folders give the names."""
    pairs = {(entry.labels, as_text(entry.path.parent.name)) for entry in entries}
    numbered = all(labels and len(labels) == 1 and labels[0].isdigit() for labels, _ in pairs)
    folders = {folder for _, folder in pairs if not (is_container(folder) or split_of(folder))}
    if not (numbered and 1 < len(pairs) == len(folders) == len({labels for labels, _ in pairs})):
        return entries
    return [replace(entry, labels=(as_text(entry.path.parent.name),)) for entry in entries]
