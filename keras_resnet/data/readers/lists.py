"""Lists of images with their labels, splits and groups, as spreadsheets and data sets write them."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.dataset import as_text
from keras_resnet.data.readers import columns
from keras_resnet.data.readers.columns import Names
from keras_resnet.data.readers.paths import FileIndex, Mention, is_batch, is_generic, split_of, words
from keras_resnet.data.readers.reading import Entry, Evidence, Hints, Reading
from keras_resnet.data.readers.tables import NamesNoImage, Table, at_path, name_parts, read_table, tables_among
from keras_resnet.data.targets import Target
from keras_resnet.errors import UserError


def read_list(path: Path, index: FileIndex, hints: Hints) -> Reading:
    """A list as DATA. Without labels of its own, it takes those of the images' folders."""
    own, home = read_table(path, index, _options(hints)), path.parent
    own.label_columns = columns.label_columns(own, hints.classes)
    reading = Reading(f"those in {path.name}", Evidence.LIST, home)
    _find_task(own, hints.classes, reading)
    for entry in _entries(own, _separator([own], reading), reading):
        # A path stays as it was written, and a bare id gets its file's name.
        written, real = entry.name.replace("\\", "/"), os.path.relpath(entry.path, home)
        spelt_out = Path(written).suffix and len(Path(written).parts) >= len(Path(real).parts)
        reading.entries.append(replace(entry, name=written if spelt_out else real))
    reading.entries = _named_by_folders(reading.entries, unlabelled=not own.label_columns)
    if not reading.labelled:
        raise UserError(
            f"{path} lists no labelled image. If one of {', '.join(own.titles)} holds the labels, "
            "name it with --label-columns."
        )
    return reading


def read_lists(index: FileIndex, files: list[Path], reading: Reading, hints: Hints) -> None:
    """Add what the lists among `files` say to the `reading` of the images' paths."""
    by_path = {entry.path: entry for entry in reading.entries}
    options, has_folders = _options(hints), _has_class_folders(reading)
    found = _one_way_to_split(_lists(index, files, reading.root, options, has_folders), reading)
    for title in options.named_columns:
        if not any(each.find(title) is not None for each in found):
            has = "".join(f" {each.path.name} has {', '.join(each.titles)}." for each in found[:3])
            raise UserError(f"{index.root} has no list of its images with the column {title!r}.{has}")
    if has_folders:
        found = [each for each in found if _counts_beside_folders(each, found, by_path, reading)]
    found.sort(key=lambda each: (each.part != "train", bool(each.part), not _is_titled(each), -len(each.lines)))

    first, classes = None, {*hints.classes, *(reading.classes if has_folders else ())}
    for each in found if not options.class_level else ():
        each.label_columns = _label_columns(each, first, classes, reading)
        if each.label_columns and not first:
            _find_task(each, classes, reading)
            first = each
            classes |= set(each.label_titles if len(each.label_titles) > 1 else each.columns[each.label_columns[0]])
    separator, rows = _separator(found, reading), defaultdict(list)
    for each in found:
        entries = _entries(each, separator, reading)
        in_test = (e.part == "test" or (e.path in by_path and by_path[e.path].part == "test") for e in entries)
        # A sample submission gives every test image the same label.
        placeholder = each is not first and len(entries) > 1 and len(set(map(_said, entries))) == 1 and all(in_test)
        for entry in entries:
            ignores_splits = options.class_level and not options.split_column
            labels, part = None if placeholder else entry.labels, None if ignores_splits else entry.part
            rows[entry.path].append(replace(entry, labels=labels, part=part, name=""))
    if not rows:
        return
    overrules = first and (options.label_columns or options.task == "regress" or reading.problem or not has_folders)
    reading.entries = _merged(by_path, rows, None if overrules else _folder_names(by_path, rows, first), reading)
    if first:
        reading.what, reading.evidence, reading.problem = f"those in {first.path.name}", Evidence.LIST, None
        reading.entries = _named_by_folders(reading.entries, unlabelled=False)


def _options(hints: Hints) -> DataOptions:
    """A model that predicts numbers reads whole numbers as such."""
    return hints.options.replace(task="regress") if hints.task == "regress" else hints.options


def _find_task(table: Table, classes: Collection[str], reading: Reading) -> None:
    if columns.hold_numbers(table, classes):
        reading.task, reading.declared = "regress", table.label_titles


def _said(entry: Entry) -> tuple[Names | None, Target | None]:
    return entry.labels, entry.target


def _paths(table: Table, labels: Sequence[str] = ()) -> list[Path]:
    """Each row's file. One that is missing gets the path where it should be."""
    home = table.path.parent
    found = [at_path(home, cell) for cell in table.cells]
    if not all(found):
        rows = zip(table.cells, columns.parts(table), labels or table.cells, strict=True)
        by_name = table.index.find([Mention(cell, table.path, part, label) for cell, part, label in rows], ids=True)
        found = [own or other for own, other in zip(found, by_name, strict=True)]
    return [Path(os.path.normpath(path or home / cell)) for path, cell in zip(found, table.cells, strict=True)]


def _entries(table: Table, separator: str, reading: Reading) -> list[Entry]:
    cells = [table.columns[index] for index in table.label_columns]
    labels: Sequence[Names | None] = [None] * len(table.lines)
    unsure: Sequence[Names] = [()] * len(table.lines)
    numbers: Sequence[Target | None] = [None] * len(table.lines)
    if reading.task:
        numbers = columns.from_numbers(table, reading.declared)
        labels = [() if each else None for each in numbers]
    elif len(cells) > 1:
        labels, unsure = columns.from_marks(table.label_titles, cells)
        reading.declared += [title for title in table.label_titles if title not in reading.declared]
    elif cells:
        labels = columns.from_names(cells[0], separator)
    group, split = columns.group_column(table, of_classes=not reading.task), columns.split_column(table)
    groups = [""] * len(labels) if group is None else columns.without_missing(table.columns[group])
    paths = _paths(table, [own[0] if own else "" for own in labels])

    found: dict[tuple[Path, str], Entry] = {}
    rows = map(Entry, paths, labels, columns.parts(table), groups, unsure, table.cells)
    for line, entry, target in zip(table.lines, rows, numbers, strict=True):
        earlier = found.setdefault(key := (entry.path, entry.part or ""), replace(entry, target=target))
        if earlier.target != target:
            raise UserError(f"Line {line} of {table.path} gives {entry.name} other values than before. Keep one row.")
        if earlier.labels != entry.labels and table.options.task != "multilabel":
            now, before = (" ".join(each.labels or ()) for each in (entry, earlier))
            raise UserError(
                f"Line {line} of {table.path} labels {entry.name} {now!r}, after {before!r}. "
                "If each row adds a label to its image, give --task multilabel."
            )
        if entry.labels and earlier.labels != entry.labels:
            found[key] = replace(earlier, labels=tuple(dict.fromkeys((*(earlier.labels or ()), *entry.labels))))
    roles: dict[str, Sequence[int | None]]
    roles = {"images": [table.image], "labels": table.label_columns[:8], "splits": [split], "groups": [group]}
    titles = {role: ", ".join(table.titles[n] for n in own if n is not None) for role, own in roles.items()}
    used = "; ".join(f"{role} in {own}" for role, own in titles.items() if own)
    reading.notes.append(f"Columns of {table.path.name}: {used}.")
    reading.files.add(table.path)
    reading.left_out |= {f"line {line} of {table.path.name}": "no path" for line in table.without_image}
    return [found[key] for key in sorted(found)]


def _has_class_folders(paths: Reading) -> bool:
    training = [entry for entry in paths.entries if entry.part == "train"] or paths.entries
    most = 2 * sum(entry.labels is not None for entry in training) > len(training)
    return paths.evidence == Evidence.FOLDERS and most and len(paths.classes) > 1


def _lists(index: FileIndex, files: list[Path], root: Path, options: DataOptions, has_folders: bool) -> list[Table]:
    tables = []
    for path in tables_among(files, index, root):
        try:
            tables.append(read_table(path, index, options))
        except NamesNoImage:
            # Any other table may lie there too.
            if not has_folders and (split_of(path.stem) or "labels" in words(path.stem)):
                raise
    name_parts(tables)
    for table in tables:
        # A column that the user named need not be in every list.
        named = {"group_column": options.group_column, "split_column": options.split_column}
        lacking = [key for key, title in named.items() if title and table.find(title) is None]
        table.options = options.replace(**dict.fromkeys(lacking, "none"))
    return [table for table in tables if not table.matches_by_chance]


def _is_titled(each: Table) -> bool:
    return any(map(columns.is_label_title, each.titles))


def _one_way_to_split(found: list[Table], reading: Reading) -> list[Table]:
    """`trainval` only repeats `train` and `val`, and `train2` and `test2` may deal the same images out again."""
    reading.files.update(each.path for each in found)
    if any(words(each.path.stem) == ["train"] for each in found):
        found = [each for each in found if "trainval" not in words(each.path.stem)]
    numbered = defaultdict(list)
    for each in found:
        if each.part and (numbers := re.findall(r"\d+", "/".join(each.path.parts[-2:]))):
            numbered[tuple(map(int, numbers))].append(each)
    first, *later = [lists for _, lists in sorted(numbered.items()) if len({each.part for each in lists}) > 1] or [[]]
    others = [each for lists in later for each in lists]
    if not any(one.part != other.part and one.images & other.images for one in first for other in others):
        return found
    names = " and ".join(each.path.name for each in first)
    reading.notes.append(f"The lists split the images in {len(later) + 1} ways. {names} are used.")
    return [each for each in found if each not in others]


def _counts_beside_folders(each: Table, lists: list[Table], images: dict[Path, Entry], reading: Reading) -> bool:
    """A list counts if it has labels, holds images out, or helps to name most images of the splits that it reaches."""
    listed = set().union(*(other.images for other in lists if other is each or (each.part and other.part)))
    reached = {images[path].part for path in each.images if path in images}
    covered = [path in listed for path, entry in images.items() if entry.part in reached]
    if _is_titled(each) or split_of(each.path.stem) in ("val", "test") or 2 * sum(covered) > len(covered):
        return True
    reading.notes.append(f"{each.path.name} is ignored: it names few of the images, and has no labels.")
    return False


def _label_columns(table: Table, first: Table | None, classes: Collection[str], paths: Reading) -> list[int]:
    """The first list that has labels decides, so that a test list's other columns are never taken for some."""
    titles = table.options.label_columns or (first.label_titles if first else ())
    same_form = not first or table.has_header or len(table.titles) == len(first.titles)
    if same := [n for title in titles if same_form and (n := table.find(title)) is not None]:
        return same
    possible = columns.possible_labels(table)
    if table.options.label_columns or not possible:
        return []
    titled = [n for n in possible if columns.is_label_title(table.titles[n])]
    if first and (table.part or (_is_titled(first) and not titled)):
        new = [n for n in possible if not table.has_header or first.find(table.titles[n]) is None]
        return columns.naming(table, new, classes) or [n for n in titled if n in new][:1]
    if paths.classes and not paths.problem and len(possible) > 1:
        by_path = {entry.path: entry.labels for entry in paths.entries}
        named = list(map(by_path.get, _paths(table)))
        for n in titled[:1] if table.find("label") is not None else possible:
            pairs = [pair for pair in zip(table.columns[n], named, strict=True) if all(pair)]
            if pairs and columns.are_equivalent(*zip(*pairs, strict=True)):
                return [n]
    if _has_class_folders(paths) and (paths.problem or table.part in ("val", "test")):
        return columns.naming(table, possible, classes) or titled[:1]
    return columns.label_columns(table, classes)


def _separator(lists: Sequence[Table], reading: Reading) -> str:
    """One separator for all the lists of a data set."""
    single = [each for each in lists if len(each.label_columns) == 1]
    if not single or reading.task:
        return "none"
    if (options := single[0].options).label_separator or options.task == "classify":
        return options.label_separator or "none"
    cells = (cell for each in single for cell in each.columns[each.label_columns[0]])
    return columns.find_separator(cells, single[0].label_titles[0])


def _folder_names(images: dict[Path, Entry], rows: dict[Path, list[Entry]], first: Table | None) -> dict[Names, Names]:
    """The class folder that each listed label stands for, as numbers do."""
    own = ((row.labels, images[path].labels) for path in rows.keys() & images for row in rows[path])
    pairs = {(listed, folder) for listed, folder in own if listed is not None and folder}
    classes = {entry.labels for entry in images.values()}
    renames_a_class = any(
        listed != folder and listed in classes and not listed[0].isdigit() for listed, folder in pairs
    )
    if first and pairs and (renames_a_class or not columns.are_equivalent(*zip(*pairs, strict=True))):
        raise UserError(
            f"The folders and the column {first.label_titles[0]!r} of {first.path} give the images different classes. "
            f"Give --label-columns {','.join(first.label_titles)} to use the list, "
            "or --class-level 1 to use the folders."
        )
    return dict(pairs)


def _merged(
    images: dict[Path, Entry], rows: dict[Path, list[Entry]], names: dict[Names, Names] | None, reading: Reading
) -> list[Entry]:
    """A list's word counts before a folder's. Without `names`, the folders give no classes."""
    listed_parts = {row.part for own in rows.values() for row in own}
    has_split_folders, found = any(entry.part for entry in images.values()), []
    for path in sorted(images.keys() | rows.keys()):
        own, listed = images.get(path) or Entry(path, None), rows.get(path, [])
        for part in sorted({row.part for row in listed if row.part}) or [own.part]:  # type: ignore[list-item]
            said = [row for row in listed if row.part in (part, None)]
            labelled = [row for row in said if row.labels is not None]
            if len(set(map(_said, labelled))) > 1:
                raise UserError(f"Two lists give {reading.name(path)} different labels. Give one of them as DATA.")
            entry = labelled[0] if labelled else Entry(path, None if names is None else own.labels)
            labels = (names or {}).get(entry.labels or (), entry.labels)
            # The list of a split says which images are in it.
            if (part or "train") in listed_parts and not any(row.part for row in said):
                labels = labels if said and part and has_split_folders else None
            found.append(replace(entry, labels=labels, part=part, group=next((r.group for r in said if r.group), "")))
    return found


def _named_by_folders(entries: list[Entry], *, unlabelled: bool) -> list[Entry]:
    """Folders name the classes of a list that has no labels, or that numbers classes which each have a folder."""
    pairs = {(entry.labels, as_text(entry.path.parent.name)) for entry in entries if unlabelled or entry.labels}
    numbered = all(labels and len(labels) == 1 and labels[0].isdigit() for labels, _ in pairs)
    folders = {name for _, name in pairs if not (is_generic(name) or is_batch(name) or split_of(name))}
    if len(folders) < 2 or not (unlabelled or (numbered and len(pairs) == len(folders) == len(dict(pairs)))):
        return entries
    return [replace(e, labels=(as_text(e.path.parent.name),)) if unlabelled or e.labels else e for e in entries]
