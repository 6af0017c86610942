"""A folder of images, labelled by its class folders, by lists in it, or by the files' names."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.data.class_names import as_text
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers.layout import Place, find_classes, find_splits
from keras_resnet.data.readers.lists import Listing, named_by_folders, read_listing
from keras_resnet.data.readers.locating import Locator
from keras_resnet.data.readers.names import is_container, labels_in, mentioned_split, split_of, words
from keras_resnet.data.readers.photos import ImageEntry, from_listing
from keras_resnet.data.readers.tables import read_table
from keras_resnet.data.readers.walking import LIST_SUFFIXES, files_under, is_image
from keras_resnet.errors import UserError
from keras_resnet.files import PREDICTION_COLUMNS

NOT_LABELS = {"license", "licence", "readme", "credits", "attribution", "submission", "predictions", "bbox", "boxes"}


def read_folder(given: Path, options: DataOptions, known: Sequence[str] = ()) -> Dataset:
    """`known` holds the classes of a model that the data is meant for, which settle which folders are classes."""
    files = list(files_under(given))
    images = [path for path in files if is_image(path)]
    if not images:
        raise UserError(f"{given} has no images. Put each class's images in a folder of its own.")
    root, others = _unwrapped(given, images), sorted(set(files) - set(images))
    notes: list[str] = []
    try:
        entries, ambiguity = _by_folders(root, images, options, known, notes), None
    except UserError as error:
        # A list may settle it.
        entries, ambiguity = _by_folders(root, images, None, known, notes), error

    listings = {} if options.class_level else _listings(given, root, others, entries, options)
    if ambiguity and not listings:
        raise ambiguity
    left_out = {
        _name(path, root): "not an image" for path in others if path not in listings and root in path.parents[1:]
    }
    if listings:
        entries = _by_lists(entries, listings, root, options)
        notes = [listing.reading for listing in listings.values()]
        left_out |= {name: reason for listing in listings.values() for name, reason in listing.left_out.items()}
    elif options.label_columns or options.image_column or (options.group_column or "none").lower() != "none":
        raise UserError(f"{given} has no list of its images with the columns that you named. Give the list as DATA.")
    else:
        entries = _by_file_names(entries, known, notes)

    entries = _without_linked_twins(_usable(entries, root, left_out))
    if not entries:
        raise UserError(
            f"Nothing in {given} labels its images. Put each class's images in a folder of its own, name them like "
            "cat.7.jpg, or add a list with the columns `path` and `label`."
        )
    return from_listing(entries, str((given if listings else root).resolve()), left_out, notes)


def _unwrapped(root: Path, images: list[Path]) -> Path:
    """Step into a lone folder that holds all the others, as an unpacked archive has."""
    shared = Path(os.path.commonpath([path.parent for path in images]))
    for name in shared.relative_to(root).parts:
        if split_of(name) or all(path.parent == root / name for path in images):
            break
        root /= name
    return root


def _name(path: Path, root: Path) -> str:
    return as_text(path.as_posix().removeprefix(f"{root.as_posix().rstrip('/')}/"))


def _by_folders(
    root: Path, images: list[Path], options: DataOptions | None, known: Sequence[str], notes: list[str]
) -> list[ImageEntry]:
    """Without `options`, only the splits are read."""
    parents = Counter(path.parent for path in images)
    folders = {parent: tuple(map(as_text, parent.relative_to(root).parts)) for parent in parents}
    places = find_splits(set(folders.values()))
    has_splits = any(place.part for place in places.values())
    for part in "val", "test":
        # A split that is one folder such as `images` has no class folders.
        own = {place.below for place in places.values() if place.part == part}
        if len(own) == 1 and all(map(is_container, own.pop())):
            places = {folder: Place(part, ()) if place.part == part else place for folder, place in places.items()}
    # Where there are split folders, others beside them hold images of unknown use.
    counts = Counter[tuple[str, ...]]()
    for parent, count in parents.items():
        if (place := places[folders[parent]]).part or not has_splits:
            counts[place.below] += count
    classes, sentence = find_classes(counts, options.class_level, known) if options else ({}, None)
    notes += filter(None, [sentence])
    grouped = options and (options.group_column or "").lower() != "none"
    entries = []
    for path in images:
        place = places[folders[path.parent]]
        label = classes.get(place.below) if place.part or not has_splits else None
        group = place.group if grouped and place.group != label else ""
        entries.append(ImageEntry(path, _name(path, root), None if label is None else (label,), place.part, group))
    return entries


def _listings(
    given: Path, root: Path, others: list[Path], entries: list[ImageEntry], options: DataOptions
) -> dict[Path, Listing]:
    """The lists near the top that name these images."""
    labelled = 2 * sum(entry.labels is not None for entry in entries) > len(entries)
    classes = {entry.labels[0] for entry in entries if entry.labels}
    has_classes = labelled and len(classes) > 1 and not all(map(is_container, classes))
    stems, found = {entry.path.stem for entry in entries}, {}
    for path in others:
        near_top = len(path.relative_to(root if root in path.parents else given).parts) <= 2
        if path.suffix.lower() not in LIST_SUFFIXES or not near_top or path.stem in stems or not _may_hold_labels(path):
            continue
        locator = Locator(path.parent, lambda: (entry.path for entry in entries))
        try:
            table = read_table(path, locator, options.image_column)
        except UserError:
            # Any other table may lie there too. One that is named as a list of labels must be read.
            telling = split_of(path.stem) or {"label", "labels"} & set(words(path.stem))
            if telling and not has_classes:
                raise
            continue
        part = mentioned_split(path.stem) or (split_of(path.parent.name) if path.parent != given else None)
        # Beside class folders, a table of notes on the images need have no labels.
        needed = not has_classes or (part is not None and any(e.part == part and not e.labels for e in entries))
        found[path] = read_listing(table, locator, options, part, labels_needed=needed)
    if any(words(path.stem) == ["train"] for path in found):
        found = {path: listing for path, listing in found.items() if "trainval" not in words(path.stem)}
    return found


def _may_hold_labels(path: Path) -> bool:
    with path.open("rb") as file:
        ours = file.readline().strip() == ",".join(PREDICTION_COLUMNS).encode()
    return not (ours or NOT_LABELS & set(words(path.stem)))


def _by_lists(
    entries: list[ImageEntry], listings: dict[Path, Listing], root: Path, options: DataOptions
) -> list[ImageEntry]:
    """A list's word counts before a folder's, and folders say what it leaves open."""
    by_path = {os.path.normpath(entry.path): entry for entry in entries}
    merged: dict[tuple[str, str | None], ImageEntry] = {}
    pairs = set()
    # Lists of a split come first, so that one of all the images only adds to them.
    for path, listing in sorted(listings.items(), key=lambda item: not item[1].entries[0].part):
        for listed in listing.entries:
            key = os.path.normpath(listed.path)
            own = by_path.get(key, replace(listed, name=_name(Path(key), root), labels=None))
            part = listed.part or next((p for p in ("train", "val", "test") if (key, p) in merged), own.part)
            earlier = merged.get((key, part))
            if earlier and None not in (earlier.labels, listed.labels) and earlier.labels != listed.labels:
                raise UserError(f"{path} and another list give {own.name} different labels. Give one of them as DATA.")
            labels = earlier.labels if earlier and listed.labels is None else listed.labels
            group = listed.group or (earlier or own).group
            merged[key, part] = replace(own, labels=labels, part=part, group=group)
            if own.labels and listed.labels and not is_container(own.labels[0]):
                pairs.add((listed.labels, own.labels, path))

    # Where a list's labels only stand for the class folders, as numbers do, the folders name the classes.
    names = {listed: folder for listed, folder, _ in pairs}
    one_to_one = len({pair[:2] for pair in pairs}) == len(names) == len(set(names.values()))
    if not (one_to_one or options.label_columns or len({folder for _, folder, _ in pairs}) == 1):
        path = min(path for *_, path in pairs)
        raise UserError(
            f"{path} and the folders give the images different classes. "
            "Give the list as DATA to use it, or --class-level 1 to use the folders."
        )
    names = names if one_to_one and len(names) > 1 and not options.label_columns else {}
    folders_label = not any(entry.labels is not None for entry in merged.values()) or bool(names)
    listed_paths, parts = {key for key, _ in merged}, {entry.part for entry in merged.values()}
    found = []
    for (key, _), entry in merged.items():
        fallback = by_path[key].labels if key in by_path and (folders_label or not pairs) else None
        found.append(replace(entry, labels=fallback if entry.labels is None else names.get(entry.labels, entry.labels)))
    for key, entry in by_path.items():
        if key not in listed_paths:
            # The list of a split says which images are in it.
            counts = (entry.part or "train") not in parts and (folders_label or not pairs)
            named = entry.labels and not is_container(entry.labels[0])
            found.append(entry if counts and named else replace(entry, labels=None))
    return named_by_folders(sorted(found, key=lambda entry: entry.path))


def _by_file_names(entries: list[ImageEntry], known: Sequence[str], notes: list[str]) -> list[ImageEntry]:
    by_part = defaultdict(list)
    for entry in entries:
        by_part[entry.part].append(entry)
    found: list[ImageEntry] = []
    lone = len({entry.labels for entry in entries} - {None}) == 1 and not known
    for part, members in sorted(by_part.items(), key=lambda item: item[0] != "train"):
        classes = {entry.labels for entry in members} - {None}
        if (not classes or lone) and (part or len(by_part) == 1):
            seen = {label for entry in found for label in entry.labels or ()}
            labels = labels_in([as_text(entry.path.stem) for entry in members], [*known, *seen])
            if example := next((pair for pair in zip(members, labels, strict=True) if pair[1]), None):
                notes.append(f"Classes come from file names: {example[0].name} is {example[1]!r}.")
                members = [replace(e, labels=(n,) if n else None) for e, n in zip(members, labels, strict=True)]
        found += members
    return found


def _usable(entries: list[ImageEntry], root: Path, left_out: dict[str, str]) -> list[ImageEntry]:
    """Leave out the images without a label: a folder of them under its own name."""
    labelled = {entry.path.parent for entry in entries if entry.labels is not None}
    unlabelled = Counter(entry.path.parent for entry in entries if entry.labels is None)
    for entry in entries:
        folder = entry.path.parent
        if entry.labels is None and (folder in labelled or folder == root or unlabelled[folder] == 1):
            left_out[entry.name] = "in no class folder or list"
        elif entry.labels is None:
            left_out[f"{_name(folder, root)}/"] = f"{unlabelled[folder]} images in no split, class folder or list"
    return [entry for entry in entries if entry.labels is not None]


def _without_linked_twins(entries: list[ImageEntry]) -> list[ImageEntry]:
    """A folder that links reach a second time in one split counts once, where it really is."""
    folders = {(entry.path.parent, entry.part) for entry in entries}
    first: dict[tuple[Path, str | None], Path] = {}
    for folder, part in sorted(
        folders, key=lambda pair: (sum(p.is_symlink() for p in [pair[0], *pair[0].parents]), pair[0])
    ):
        first.setdefault((folder.resolve(), part), folder)
    kept = {(folder, part) for (_, part), folder in first.items()}
    return [entry for entry in entries if (entry.path.parent, entry.part) in kept]
