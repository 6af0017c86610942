"""The splits and classes that images' paths give. Where a tree can be read in two ways, it is not guessed."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from keras_resnet.data.dataset import as_text, match_name
from keras_resnet.data.readers import paths
from keras_resnet.data.readers.columns import spellings
from keras_resnet.data.readers.paths import folded, is_batch, is_generic, is_serial, split_of, splits_of, words
from keras_resnet.data.readers.reading import Entry, Evidence, Hints, Reading
from keras_resnet.errors import UserError

# A folder, as the names that lead to it from the data's root.
Folder = tuple[str, ...]

DATE_OR_CAMERA_FOLDER = re.compile(r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d[\W\d_]*|DCIM|[1-9]\d\d[A-Z_]{5}")
UNLABELLED = {"unlabeled", "unlabelled", "unsorted"}
# A class, what follows it, and a counter: `cat.7`, `Maine_Coon_12`, `cat (3)`, or the other way round, `0007_cat`.
FILE_NAMES = (
    r"(?P<label>.*?[^\W\d_])(?P<gap>[\W_]*)\d[\W\d_]*",
    r"\d+(?P<gap>[\W_]+)(?P<label>.*[^\W\d_])",
)
# How cameras, browsers and video tools name files.
MACHINE_NAMED = re.compile(r"(?:[A-Z]{3,4}_?\d{4}.*|(?i:.*(image|img|photo|download|frame|screenshot)s?[\W\d_]*))")


def read_paths(given: Path, images: list[Path], hints: Hints) -> Reading:
    """An entry for every image, labelled by its folder or else by its name."""
    root, levels, known = _unwrapped(given, images), hints.options.class_level, hints.classes
    folders = {parent: tuple(map(as_text, parent.relative_to(root).parts)) for parent in {p.parent for p in images}}
    reading = Reading("the names of the folders", Evidence.FOLDERS, root)
    places = _splits(set(folders.values()), reading)
    has_splits = any(part for part, _ in places.values())
    # Beside split folders, other folders hold images of unknown use.
    below = {parent: places[own][1] if places[own][0] or not has_splits else () for parent, own in folders.items()}
    counts = Counter(below[path.parent] for path in images)

    def label(classes: dict[Folder, str]) -> list[Entry]:
        found = ((path, classes.get(below[path.parent])) for path in images)
        return [Entry(path, (name,) if name else None, places[folders[path.parent]][0]) for path, name in found]

    try:
        chosen = _at_levels(counts, levels or _known_level(counts, known))
        reading.entries = label(chosen) if chosen or levels else _named(label(_classes(counts)), known)
    except UserError as error:
        reading.entries, reading.problem = label(_at_levels(counts, [1])), str(error)
    if reading.problem or chosen or len(reading.classes) > 1:
        return replace(reading, entries=_flat_splits_by_name(reading.entries, reading.classes))
    if by_name := _by_file_names(reading, given, hints):
        return by_name
    # Folders such as `person1` are the classes where nothing else is.
    tops = _at_levels(counts, [1])
    if not reading.classes and len(set(tops.values())) > 1 and all(is_batch(n, paths.SOURCES) for n in tops.values()):
        return replace(reading, evidence=Evidence.FILE_NAMES, entries=label(tops))
    return reading


def _unwrapped(root: Path, images: list[Path]) -> Path:
    """Step into a lone folder that holds all the others, as an unpacked archive has."""
    shared = Path(os.path.commonpath({path.parent for path in images}))
    for name in shared.relative_to(root).parts:
        if split_of(name) or all(path.parent == root / name for path in images):
            break
        root /= name
    return root


def _children(folders: Iterable[Folder]) -> dict[Folder, set[str]]:
    children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return dict(children)


def _splits(folders: Collection[Folder], reading: Reading) -> dict[Folder, tuple[str | None, Folder]]:
    """Each folder's split, and its path without the split folders."""
    children = _children(folders)
    splits = {parent: _splits_among(parent, children, folders) for parent in children}
    folds = sorted("/".join(p) for p, found in splits.items() if found and p and is_batch(p[-1], {"fold", "split"}))
    if len(folds) > 1:
        reading.problem = f"{folds[0]}/ and {folds[1]}/ each split the images their own way. Give one of them as DATA."
    places = {}
    for folder in folders:
        parts = [splits[folder[:depth]].get(name) for depth, name in enumerate(folder)]
        below = tuple(name for name, part in zip(folder, parts, strict=True) if not part)
        places[folder] = next(filter(None, parts), None), below
    return places


def _splits_among(parent: Folder, children: dict[Folder, set[str]], with_images: Collection[Folder]) -> dict[str, str]:
    own = sorted(children[parent])
    # An archive unpacked into a folder of its own name repeats it.
    if parent[-1:] == tuple(own):
        is_split = split_of(parent[-1]) or parent[-1] in _splits_among(parent[:-1], children, with_images)
        return dict.fromkeys(own, "train") if is_split else {}
    found = splits_of(own)
    # `train` may also be a class, beside `bus` and `car`. A split holds class folders, or stands among splits.
    others = [name for name in own if name not in found and not is_generic(name)]
    inside = [child for name in found for child in children.get((*parent, name), ()) if not is_generic(child)]
    if len(found) == 1 and others:
        (name,) = found
        if paths.is_evaluation(name) or ((*parent, name) in with_images and len(others) > len(inside)):
            return {}
    if others and not inside and len(set(found.values())) <= len(others):
        return {}
    # Beside `test`, it is unknown what `test2` or `eval` is for.
    plain = {name: part for name, part in found.items() if name.lower().startswith(part) and name.isalpha()}
    return {name: part for name, part in found.items() if name in plain or part not in plain.values()}


def _at_levels(folders: Iterable[Folder], levels: Sequence[int]) -> dict[Folder, str]:
    return {own: "/".join(own[n - 1] for n in levels) for own in folders if levels and len(own) >= max(levels)}


def _known_level(folders: Collection[Folder], known: Sequence[str]) -> list[int]:
    """The level whose folders are all classes of the model."""
    for level in range(1, min((len(own) for own in folders if own and known), default=0) + 1):
        if all(match_name(name, known) for name in set(_at_levels(folders, [level]).values())):
            return [level]
    return []


def _classes(images: Counter[Folder]) -> dict[Folder, str]:
    """The deepest folders are the classes, after those that only hold or count images have been passed over."""
    named = {folder: _class_names(folder) for folder in images}
    own, total = Counter[Folder](), Counter[Folder]()
    for folder, path in named.items():
        own[path] += images[folder]
        total.update({path[:depth]: images[folder] for depth in range(1, len(path) + 1)})
    children = _children(own)
    # A folder with images of its own is a class, and its subfolders are part of it. A stray image doesn't count.
    holders = {p for p, count in own.items() if p and (count > 2 or count >= 0.1 * total[p] or len(children[p]) == 1)}
    cut = {f: next((p[:n] for n in range(1, len(p) + 1) if p[:n] in holders), ()) for f, p in named.items()}
    leaves = {folder: path for folder, path in cut.items() if path and path[-1].lower() not in UNLABELLED}
    # An only child adds nothing to its parent's name, unless that parent wraps everything.
    while (nested := {p for p in leaves.values() if len(p) > 1}) and 1 < len(nested) == len({p[:-1] for p in nested}):
        leaves = {folder: path[:-1] or path for folder, path in leaves.items()}
    _check_tree(leaves)
    return {folder: path[-1] for folder, path in leaves.items()}


def _class_names(folder: Folder) -> Folder:
    kept: list[str] = []
    for name in folder:
        holds_images = set(words(name) or [""]) <= paths.IMAGES or DATE_OR_CAMERA_FOLDER.fullmatch(name)
        if not (holds_images or is_batch(name) or (kept and is_serial(name))):
            kept.append(name)
    return tuple(kept)


def _check_tree(leaves: dict[Folder, Folder]) -> None:
    """A name under two parents may be a class or only a batch. So may folders that differ in a number alone."""
    children, parents = _children(leaves.values()), defaultdict(set)
    for parent, own in children.items():
        # `apple/apple` beside `apple/crab apple` is no repeat.
        for name in own - set(parent[-1:]):
            parents[name].add(parent)
    branching = [parent for parent, own in children.items() if len(own) > 1]
    siblings = [children[parent] for parent in branching if len(parent) > len(min(branching, key=len))]
    numbered = siblings and all(len({tuple(words(name)) for name in own}) == 1 for own in siblings)
    for folder, path in sorted(leaves.items(), key=lambda item: (-len(item[1]), item[1])):
        repeated = [n for n in range(1, len(path)) if len(parents[path[n]]) > 1]
        if depth := min(repeated, default=len(path) - 1 if numbered else 0):
            upper, lower = (folder.index(name) + 1 for name in path[depth - 1 : depth + 1])
            raise UserError(
                f"The images in {'/'.join(folder)}/ could be of the class {path[depth - 1]!r} or {path[depth]!r}. "
                f"Give --class-level {upper} for the first, {lower} for the second, or {upper},{lower} for both."
            )


def _named(entries: list[Entry], known: Sequence[str]) -> list[Entry]:
    """A folder such as `photos` is a class only beside other training classes."""
    trained = {entry.labels[0] for entry in entries if entry.labels and entry.part in (None, "train")}
    classes = {entry.labels[0] for entry in entries if entry.labels}
    dropped = {(name,) for name in classes - {*known, *(trained if len(trained) > 1 else ())} if is_generic(name)}
    return [replace(entry, labels=None) if entry.labels in dropped else entry for entry in entries]


def _flat_splits_by_name(entries: list[Entry], classes: Collection[str]) -> list[Entry]:
    """A split without class folders may name its files after the classes."""
    done = {None, *(entry.part for entry in entries if entry.labels)}

    def named(entry: Entry) -> Entry:
        matches = (re.fullmatch(pattern, as_text(entry.path.stem)) for pattern in FILE_NAMES)
        return replace(entry, labels=next(((m["label"],) for m in matches if m and m["label"] in classes), None))

    return [entry if entry.part in done else named(entry) for entry in entries]


def _by_file_names(folders: Reading, given: Path, hints: Hints) -> Reading | None:
    training = [entry for entry in folders.entries if entry.part in (None, "train")] or folders.entries
    for pattern in FILE_NAMES:
        matches = [re.fullmatch(pattern, as_text(entry.path.stem)) for entry in training]
        spelling = spellings([match["label"] for match in matches if match])
        counts = Counter(spelling[match["label"]] for match in matches if match)
        are_known = bool(counts) and all(match_name(name, hints.classes) for name in counts)
        if are_known or (len(counts) > 1 and sum(n for n in counts.values() if n > 1) >= 0.9 * len(training)):
            break
    else:
        return None
    labels = {e.path: (spelling[m["label"]],) for e, m in zip(training, matches, strict=True) if m}
    entries = [replace(entry, labels=labels.get(entry.path)) for entry in folders.entries]
    example = next(iter(labels))
    what = f"the file names, such as {labels[example][0]!r} in {folders.name(example)}"
    reading = Reading(what, Evidence.FILE_NAMES, folders.root, _flat_splits_by_name(entries, counts))
    # One class's folder holds files from many sources, each with names of its own.
    in_one_class = folders.classes - {given.stem} or (split_of(given.parent.name) and not is_generic(given.name))
    in_one_class = in_one_class or folded(given.name).rstrip("s") in {folded(n).rstrip("s") for n in counts}
    by_machine = 100 * sum(bool(MACHINE_NAMED.fullmatch(path.stem)) for path in labels) > len(labels)
    doubtful = in_one_class or by_machine or len({m["gap"] for m in matches if m}) > 1
    if doubtful and not (are_known or hints.options.task):
        reading.problem = (
            f"Only the file names could give classes to the images in {example.parent}, such as "
            f"{' and '.join(repr(name) for name, _ in counts.most_common(2))}, and they may all be of one class. "
            "Give --task classify if those are classes. Otherwise give a folder that has a folder for each class."
        )
    return reading
