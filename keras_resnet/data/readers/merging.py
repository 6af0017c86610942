"""The lists that lie in a folder of images: which of them count, and what they add to what the folders say."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.readers import columns
from keras_resnet.data.readers.label_cells import Labels
from keras_resnet.data.readers.lists import Listing, named_by_folders, read_listing
from keras_resnet.data.readers.locating import Locator
from keras_resnet.data.readers.names import is_container, mentioned_split, split_of, splits_of, words
from keras_resnet.data.readers.photos import ImageEntry
from keras_resnet.data.readers.tables import PATH_TITLES, Table, UnclearTable, is_number, plain, read_table
from keras_resnet.data.readers.walking import LIST_SUFFIXES, name_under
from keras_resnet.errors import UserError
from keras_resnet.files import PREDICTION_COLUMNS

NOT_LABELS = {"license", "licence", "readme", "credits", "attribution", "submission", "predictions", "bbox", "boxes"}


@dataclass(frozen=True)
class Candidate:
    """A table that names some of the images. `part` is the split that its own name stands for."""

    table: Table
    locator: Locator
    part: str | None

    @property
    def path(self) -> Path:
        return self.table.path

    @cached_property
    def images(self) -> set[str]:
        """Every file that its rows may mean."""
        cells = set(self.table.columns[self.table.image])
        return {os.path.normpath(path) for cell in cells for path in self.locator.candidates(cell)}

    def has(self, titles: Collection[str]) -> bool:
        return all(self.table.find(title) is not None for title in titles)


def find_listings(
    given: Path,
    root: Path,
    files: list[Path],
    entries: list[ImageEntry],
    options: DataOptions,
    notes: list[str],
    *,
    unclear_folders: bool,
) -> dict[Path, Listing]:
    """Read the lists among `files` that count, the training list first. `entries` hold what the folders say."""
    classes = _folder_classes(entries)
    found = _one_way_to_split(_candidates(given, root, files, entries, options, notes, bool(classes)), notes)
    named = columns.named_columns(options)
    if not all(title.isdigit() or any(each.has([title]) for each in found) for title in named):
        raise UserError(
            f"{given} has no list of its images with the columns that you named."
            + "".join(f" {each.path.name} has {', '.join(each.table.titles)}." for each in found[:3])
        )
    if classes or unclear_folders:
        strays = [each for each in _strays(found, entries, bool(classes)) if not (named and each.has(named))]
        notes += [f"{name_under(given, each.path)} is ignored: it is no list of most of the images." for each in strays]
        found = [each for each in found if each not in strays]

    found.sort(key=lambda each: (each.part != "train", bool(each.part), not _is_titled(each), -len(each.table.lines)))
    chosen = _label_columns(found, options, classes)
    separator = columns.separator([(each.table, own) for each, own in zip(found, chosen, strict=True)], options)
    listings = {}
    for each, own in zip(found, chosen, strict=True):
        try:
            listings[each.path] = read_listing(each.table, each.locator, _for(each, options), own, separator, each.part)
        except UserError as error:
            if not classes or named or _is_named_as_labels(each.path):
                raise
            notes.append(f"{name_under(given, each.path)} is ignored. {error}")
    return _without_placeholders(listings, entries, notes)


def _folder_classes(entries: list[ImageEntry]) -> set[str]:
    """The classes, if folders give them to most of the training images."""
    training = [entry for entry in entries if entry.part == "train"] or entries
    classes = {label for entry in entries for label in entry.labels or ()}
    labelled = 2 * sum(entry.labels is not None for entry in training) > len(training)
    return classes if labelled and len(classes) > 1 and not all(map(is_container, classes)) else set()


def _candidates(
    given: Path,
    root: Path,
    files: list[Path],
    entries: list[ImageEntry],
    options: DataOptions,
    notes: list[str],
    has_classes: bool,
) -> list[Candidate]:
    """The tables near the top that name any of the images."""
    stems, tables = {entry.path.stem for entry in entries}, []
    for path in files:
        near_top = len(path.relative_to(root if root in path.parents else given).parts) <= 2
        if path.suffix.lower() not in LIST_SUFFIXES or not near_top or path.stem in stems or not _may_hold_labels(path):
            continue
        locator = Locator(path.parent, lambda: (entry.path for entry in entries))
        try:
            tables.append((read_table(path, locator, options), locator))
        except UserError as error:
            # Any other table may lie there too.
            if not has_classes and (_is_named_as_labels(path) or isinstance(error, UnclearTable)):
                raise
            if isinstance(error, UnclearTable):
                notes.append(f"{name_under(given, path)} is ignored. {error}")
    by_stem = splits_of({table.path.stem for table, _ in tables})
    by_folder = splits_of({table.path.parent.name for table, _ in tables if table.path.parent != given})
    return [
        Candidate(
            t, locator, by_stem.get(t.path.stem) or mentioned_split(t.path.stem) or by_folder.get(t.path.parent.name)
        )
        for t, locator in tables
    ]


def _may_hold_labels(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            # Earlier releases wrote only these five.
            ours = file.readline().startswith(",".join(PREDICTION_COLUMNS[:5]).encode())
    except OSError:
        return False
    return not (ours or NOT_LABELS & set(words(path.stem)))


def _is_named_as_labels(path: Path) -> bool:
    return bool(split_of(path.stem) or {"label", "labels"} & set(words(path.stem)))


def _is_titled(each: Candidate) -> bool:
    return each.table.find(*columns.LABEL_TITLES, *columns.LIKELY_LABEL_TITLES) is not None


def _one_way_to_split(found: list[Candidate], notes: list[str]) -> list[Candidate]:
    """`trainval` only repeats `train` and `val`, and `train2` and `test2` may deal the same images out again."""
    if any(words(each.path.stem) == ["train"] for each in found):
        found = [each for each in found if "trainval" not in words(each.path.stem)]
    numbered = defaultdict(list)
    for each in found:
        if each.part and (numbers := re.findall(r"\d+", f"{each.path.parent.name} {each.path.stem}")):
            numbered[tuple(map(int, numbers))].append(each)
    first, *later = [lists for _, lists in sorted(numbered.items()) if len({each.part for each in lists}) > 1] or [[]]
    others = [each for lists in later for each in lists]
    if not any(one.part != other.part and one.images & other.images for one in first for other in others):
        return found
    notes.append(
        f"The lists split the images in {len(later) + 1} ways. The first is used: "
        f"{', '.join(each.path.name for each in first)}. Move them away to use the next."
    )
    return [each for each in found if each not in others]


def _strays(found: list[Candidate], entries: list[ImageEntry], has_classes: bool) -> list[Candidate]:
    """Beside class folders, lists count only if together they name most images of the split folders they reach into."""
    by_path = {os.path.normpath(entry.path): entry for entry in entries}
    parts = {entry.part for entry in entries}
    strays = [each for each in found if _only_numbers_match(each.table)]
    found = [each for each in found if each not in strays]
    listed = Counter(path for each in found for path in each.images)
    for each in found:
        own = [by_path[path] for path in each.images if path in by_path]
        reached = {entry.part for entry in own}
        governed = [path in listed for path, entry in by_path.items() if entry.part in reached]
        # These take nothing from the folders: a list that labels a flat folder, and one that holds some images out.
        adds_labels = has_classes and 2 * sum(entry.labels is None for entry in own) > len(own)
        holds_out = split_of(each.path.stem) in ("val", "test") and each.part not in parts
        # A few rows, such as corrections, don't count for lying beside a full list.
        excerpt = not each.part and 2 * len(own) <= len(governed) and all(listed[path] > 1 for path in each.images)
        if not (adds_labels or holds_out or (2 * sum(governed) > len(governed) and not excerpt)):
            strays.append(each)
    return strays


def _only_numbers_match(table: Table) -> bool:
    """Epochs and counts match numbered images by chance."""
    title = table.titles[table.image]
    of_images = plain(title) in PATH_TITLES or plain(title).endswith(("id", "name"))
    return table.has_header and not of_images and all(map(is_number, filter(None, table.columns[table.image])))


def _for(each: Candidate, options: DataOptions) -> DataOptions:
    """A column that the user named need not be in every list."""
    named = {"group_column": options.group_column, "split_column": options.split_column}
    return options.replace(**{key: "none" for key, title in named.items() if title and not each.has([title])})


def _label_columns(found: list[Candidate], options: DataOptions, classes: set[str]) -> list[list[int]]:
    """Each list's label columns. The first list that has any decides, so that a test list's other columns are none."""
    chosen: list[list[int]] = []
    first, titles = None, list(options.label_columns or ())
    for each in found:
        table, own_options = each.table, _for(each, options)
        if options.label_columns:
            own = columns.label_columns(table, own_options) if each.has(titles) else []
        elif first is None:
            own = _first_label_columns(each, own_options, classes, may_guess=each is found[0] or not each.part)
        elif len(titles) == 1 and each.has(titles):
            own = [table.named(titles[0], "--label-columns")]
        elif _is_titled(each) or table.has_header != first.has_header or any(each.has([title]) for title in titles):
            own = columns.label_columns(table, own_options, needed=False)
            # A test list may keep a column such as `species` that the training list has beside its labels.
            own = [n for n in own if table.titles[n] in titles or first.find(table.titles[n]) is None]
        else:
            own = []
        if own and first is None:
            first, titles = table, titles or [table.titles[index] for index in own]
        chosen.append(own)
    return chosen


def _first_label_columns(each: Candidate, options: DataOptions, classes: set[str], *, may_guess: bool) -> list[int]:
    table = each.table
    if not classes:
        if not (may_guess or _is_titled(each)):
            return []
        return columns.label_columns(table, options) or columns.spare_label_columns(table, options)
    # Beside class folders, a column needs more to speak for it than that it is the only one.
    own = columns.label_columns(table, options, needed=False)
    titles = {table.titles[index] for index in own}
    of_training = each.part in (None, "train") and (_is_named_as_labels(each.path) or not table.has_header)
    if own and (_is_titled(each) or of_training or titles & classes):
        return own
    matching = (n for n, cells in enumerate(table.columns) if 2 * sum(cell in classes for cell in cells) > len(cells))
    return [n for n in matching if n != table.image][:1] if each.part in ("val", "test") else []


def _without_placeholders(
    listings: dict[Path, Listing], entries: list[ImageEntry], notes: list[str]
) -> dict[Path, Listing]:
    """A sample submission gives every test image the same label."""
    testing = {os.path.normpath(entry.path) for entry in entries if entry.part == "test" and entry.labels is None}
    found = dict(listings)
    for path, listing in list(listings.items())[1:]:
        rows = listing.entries
        constant = len(rows) > 1 and listing.has_labels and len({row.labels for row in rows}) == 1
        if constant and all(row.part == "test" or os.path.normpath(row.path) in testing for row in rows):
            notes.append(f"The labels in {path.name} are ignored: it gives every test image the same one.")
            found[path] = replace(listing, entries=[replace(row, labels=None) for row in rows])
    return found


def merged(
    entries: list[ImageEntry], listings: dict[Path, Listing], root: Path, options: DataOptions
) -> list[ImageEntry]:
    """A list's word counts before a folder's, and folders say what it leaves open."""
    by_path = {os.path.normpath(entry.path): entry for entry in entries}
    names = _folder_names(by_path, listings, options)
    rows = defaultdict(list)
    for listing in listings.values():
        for row in listing.entries:
            rows[os.path.normpath(row.path)].append(row)
    listed_parts = {row.part for listing in listings.values() for row in listing.entries}
    has_split_folders = any(entry.part for entry in entries)

    found = []
    for key in by_path.keys() | rows.keys():
        own = by_path.get(key) or ImageEntry(rows[key][0].path, name_under(root, Path(key)), None)
        for part in {row.part for row in rows[key]} - {None} or {own.part}:
            said = [row for row in rows[key] if row.part in (part, None)]
            labels = {row.labels for row in said if row.labels is not None}
            if len(labels) > 1:
                raise UserError(f"Two lists in {root} give {own.name} different labels. Give one of them as DATA.")
            label = labels.pop() if labels else None
            if names is not None:
                label = own.labels if label is None else names.get(label, label)
            # The list of a split says which images are in it.
            if (part or "train") in listed_parts and not any(row.part for row in said):
                label = label if said and part and has_split_folders else None
            group = next((row.group for row in said if row.group), "")
            found.append(replace(own, labels=label, part=part, group=group))
    return named_by_folders(sorted(found, key=lambda entry: (entry.path, entry.part or "")))


def _folder_names(
    by_path: dict[str, ImageEntry], listings: dict[Path, Listing], options: DataOptions
) -> dict[Labels, Labels] | None:
    """The class folder that each listed label stands for, as numbers do. None where the folders are no classes."""
    labelling = {path: listing for path, listing in listings.items() if listing.has_labels}
    if not _folder_classes(list(by_path.values())):
        return None if labelling else {}
    pairs = set()
    for path, listing in labelling.items():
        for row in listing.entries:
            own = by_path.get(os.path.normpath(row.path))
            if own and own.labels and row.labels is not None and not is_container(own.labels[0]):
                pairs.add((row.labels, own.labels))
        one_to_one = len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs})
        if not (one_to_one or options.label_columns):
            raise UserError(
                f"{path} and the folders give the images different classes. "
                "Give the list as DATA to use it, or --class-level 1 to use the folders."
            )
    return None if pairs and options.label_columns else dict(pairs)
