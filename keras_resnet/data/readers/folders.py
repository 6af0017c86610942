"""A folder of images, labelled by its class folders, by lists in it, or by the files' names."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.console import tracked
from keras_resnet.data.class_names import as_text, match_name
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers.boxes.choosing import Unlabelled, boxes_or_classes
from keras_resnet.data.readers.boxes.pictures import Pictures
from keras_resnet.data.readers.columns import named_columns
from keras_resnet.data.readers.groups import grouped_by_folders
from keras_resnet.data.readers.layout import Place, find_classes, find_splits
from keras_resnet.data.readers.merging import find_listings, merged
from keras_resnet.data.readers.names import is_container, is_evaluation, labels_in, split_of
from keras_resnet.data.readers.photos import ImageEntry, from_listing
from keras_resnet.data.readers.twins import duplicated_folders, find_masks
from keras_resnet.data.readers.walking import files_under, is_image, name_under
from keras_resnet.errors import UserError


def read_folder(given: Path, options: DataOptions, known: Sequence[str] = ()) -> Dataset:
    """`known` holds the classes of a model that the data is meant for, which settle which folders are classes."""
    notes: list[str] = []
    images, others = _files(given, notes)
    read_classes = partial(_read_classes, given, images, others, options, known, [*notes])
    return boxes_or_classes(Pictures(given, images), others, options, known, notes, read_classes)


def _read_classes(
    given: Path, images: list[Path], others: list[Path], options: DataOptions, known: Sequence[str], notes: list[str]
) -> Dataset:
    masks = find_masks(images, given)
    photos = [path for path in images if path not in masks]
    root = _unwrapped(given, photos)
    folder_notes: list[str] = []
    try:
        entries, ambiguity = _by_folders(root, photos, options, known, folder_notes), None
    except UserError as error:
        # A list may settle it.
        entries, ambiguity = _by_folders(root, photos, None, known, folder_notes), error

    listings = {}
    if not options.class_level:
        listings = find_listings(given, root, others, entries, options, notes, unclear_folders=bool(ambiguity))
    if named_columns(options) and not listings:
        raise UserError(f"{given} has no list of its images with the columns that you named. Give the list as DATA.")
    left_out = {
        name_under(root, path): "not an image" for path in others if path not in listings and root in path.parents[1:]
    }
    if listings:
        entries = merged(entries, listings, root, options)
        notes += [listing.reading for listing in listings.values()]
        left_out |= {name: reason for listing in listings.values() for name, reason in listing.left_out.items()}
    if not any(listing.has_labels for listing in listings.values()):
        if ambiguity:
            raise ambiguity
        notes += folder_notes
        entries = _by_file_names(entries, known, notes)
    if unused := sorted(masks - {entry.path for entry in entries}):
        notes.append(f"{len(unused):,} masks of the photos are left out, such as {name_under(given, unused[0])}.")
        left_out |= {name_under(given, path): "a photo's mask" for path in unused}

    entries = _without_linked_duplicates(_usable(entries, root, left_out))
    if not entries:
        raise Unlabelled(
            f"Nothing in {given} labels its images. Put each class's images in a folder of its own, name them like "
            "cat.7.jpg, or add a list with the columns `path` and `label`, or boxes as Pascal VOC, COCO or YOLO."
            + " --label-columns names another column of a list."
            * bool(listings)
        )
    entries = grouped_by_folders(entries, root, options, notes)
    order = list(dict.fromkeys(name for listing in listings.values() for name in listing.order))
    return from_listing(entries, str((given if listings else root).resolve()), left_out, notes, order)


def _files(given: Path, notes: list[str]) -> tuple[list[Path], list[Path]]:
    """The images and the other files, outside folders that only repeat another."""
    files = list(tracked("Listing files", files_under(given), None, "file"))
    images = [path for path in files if is_image(path)]
    if not images:
        raise UserError(f"{given} has no images. Put each class's images in a folder of its own.")
    others = sorted(set(files) - set(images))
    for copy in duplicated_folders(images, given):
        notes.append(f"{name_under(given, copy)}/ repeats other folders file for file, and is left out.")
        images, others = ([path for path in paths if not path.is_relative_to(copy)] for paths in (images, others))
    return images, others


def _unwrapped(root: Path, images: list[Path]) -> Path:
    """Step into a lone folder that holds all the others, as an unpacked archive has."""
    shared = Path(os.path.commonpath([path.parent for path in images]))
    for name in shared.relative_to(root).parts:
        if split_of(name) or all(path.parent == root / name for path in images):
            break
        root /= name
    return root


def _by_folders(
    root: Path, images: list[Path], options: DataOptions | None, known: Sequence[str], notes: list[str]
) -> list[ImageEntry]:
    """Without `options`, only the splits are read."""
    parents = Counter(path.parent for path in images)
    folders = {parent: tuple(map(as_text, parent.relative_to(root).parts)) for parent in parents}
    places = find_splits(set(folders.values()))
    has_splits = any(place.part for place in places.values())
    if evaluation := [
        name for f, place in places.items() if place.part == "test" for name in f[:1] if is_evaluation(name)
    ]:
        notes.append(f"{evaluation[0]}/ is the test split, since another folder is for validation.")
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
    entries = []
    for path in images:
        place = places[folders[path.parent]]
        label = classes.get(place.below) if place.part or not has_splits else None
        entries.append(ImageEntry(path, name_under(root, path), None if label is None else (label,), place.part))
    return entries


def _by_file_names(entries: list[ImageEntry], known: Sequence[str], notes: list[str]) -> list[ImageEntry]:
    by_part = defaultdict(list)
    for entry in entries:
        by_part[entry.part].append(entry)
    found: list[ImageEntry] = []
    folders = {label for entry in entries for label in entry.labels or ()}
    # For a model, a lone folder is one of its classes, unless it is only called `images`.
    lone = len(folders) == 1 and (not known or all(is_container(n) and not match_name(n, known) for n in folders))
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
            left_out[f"{name_under(root, folder)}/"] = f"{unlabelled[folder]} images in no split, class folder or list"
    return [entry for entry in entries if entry.labels is not None]


def _without_linked_duplicates(entries: list[ImageEntry]) -> list[ImageEntry]:
    """A folder that links reach a second time in one split counts once, where it really is."""
    folders = {(entry.path.parent, entry.part) for entry in entries}
    first: dict[tuple[Path, str | None], Path] = {}
    for folder, part in sorted(
        folders, key=lambda pair: (sum(p.is_symlink() for p in [pair[0], *pair[0].parents]), pair[0])
    ):
        first.setdefault((folder.resolve(), part), folder)
    kept = {(folder, part) for (_, part), folder in first.items()}
    return [entry for entry in entries if (entry.path.parent, entry.part) in kept]
