"""Work out which folders are splits and which are classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from keras_resnet.data.class_names import match_name
from keras_resnet.data.readers.names import (
    is_container,
    is_evaluation,
    is_person,
    is_serial,
    is_series,
    split_of,
    splits_of,
    words,
)
from keras_resnet.errors import UserError

# A folder, as the names that lead to it from the data's root.
Folder = tuple[str, ...]

PLAIN_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
FOLDS = {"fold", "kfold", "k", "cv", "split"}
# Folders with these words hold the same classes in another rendering or domain.
VARIANTS = {
    *("color", "colour", "rgb", "gray", "grey", "grayscale", "greyscale", "segmented", "original", "augmented"),
    *("raw", "processed", "resized", "cropped", "sketch", "cartoon", "clipart", "painting", "art", "webcam", "dslr"),
}
# Folders with these words are likely to be classes.
RANKS = {"class", "category", "species", "leaf", "character"}
VERDICTS = {"non", "no", "not", "positive", "negative", "healthy", "benign", "malignant", "abnormal", "defective"}
UNLABELLED = {"unlabeled", "unlabelled", "unsorted"}


@dataclass(frozen=True)
class Place:
    """What a folder's path says of its images. `below` is the path without its split folders."""

    part: str | None
    below: Folder


def find_splits(folders: Collection[Folder]) -> dict[Folder, Place]:
    children = _children(folders)
    places = {}
    splits = {parent: _splits_among(parent, children, folders) for parent in children}
    folds = sorted("/".join(p) for p, found in splits.items() if found and p and _is_fold(p[-1]))
    if len(folds) > 1:
        raise UserError(f"{folds[0]}/ and {folds[1]}/ each split the images their own way. Give one of them as DATA.")
    for folder in folders:
        parts = [splits[folder[:depth]].get(name) for depth, name in enumerate(folder)]
        below = tuple(name for name, part in zip(folder, parts, strict=True) if not part)
        places[folder] = Place(next(filter(None, parts), None), below)
    return places


def _is_fold(name: str) -> bool:
    return bool(words(name)) and set(words(name)) <= FOLDS


def _splits_among(parent: Folder, children: dict[Folder, set[str]], holders: Collection[Folder]) -> dict[str, str]:
    """`holders` are the folders with images of their own."""
    names = sorted(children[parent])
    # An archive unpacked into a folder of its own name repeats it.
    if parent[-1:] == tuple(names):
        is_split = split_of(parent[-1]) or parent[-1] in _splits_among(parent[:-1], children, holders)
        return dict.fromkeys(names, "train") if is_split else {}
    found = splits_of(names)
    # `train` may also be a class, beside `bus` and `car`. A split holds class folders, or stands among splits.
    others = [name for name in names if name not in found and not is_container(name)]
    inside = [child for name in found for child in children.get((*parent, name), ()) if not is_container(child)]
    if len(found) == 1 and others:
        (name,) = found
        if is_evaluation(name) or ((*parent, name) in holders and len(others) > len(inside)):
            return {}
    if not (inside or not others or len(set(found.values())) > len(others)):
        return {}
    # Beside `test`, it is unknown what `test2` or `eval` is for.
    plain = {name: part for name, part in found.items() if name.lower() in PLAIN_SPLITS}
    return {name: part for name, part in found.items() if name in plain or part not in plain.values()}


def _children(folders: Iterable[Folder]) -> dict[Folder, set[str]]:
    children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return dict(children)


def find_classes(
    images: Counter[Folder], levels: Sequence[int] | None, known: Sequence[str]
) -> tuple[dict[Folder, str], str | None]:
    """The class of each folder that has one, and a sentence where they are not simply the top folders.

    `images` counts each folder's own images. `known` holds the classes of a model that the data is meant for.
    """
    folders = [folder for folder in images if folder]
    if levels:
        return _at_levels(folders, levels), None
    deepest = max(map(len, folders), default=0)
    if known and deepest > 1:
        for level in range(1, deepest + 1):
            classes = _at_levels(folders, [level])
            if len(classes) == len(folders) and all(match_name(name, known) for name in set(classes.values())):
                return classes, None

    paths = _class_paths(images)
    labelled = {folder: path for folder, path in paths.items() if path[-1].lower() not in UNLABELLED}
    if len(set(labelled.values())) > 1 and not UNLABELLED & {name.lower() for name in known}:
        paths = labelled
    top = _wrappers(set(paths.values()))
    chosen = _leaves_or_parents({path[top:] for path in paths.values() if path[top:]}, top)
    classes = {folder: chosen[path[top:]] for folder, path in paths.items() if path[top:]}
    if len(set(classes.values())) == 1 and is_container(next(iter(classes.values()))) and not known:
        return {}, None
    if not classes or all(folder[top:] == (name,) for folder, name in classes.items()):
        return classes, None
    example = max(classes, key=len)
    return classes, f"The class of {'/'.join(example)}/ is {classes[example]!r}. --class-level chooses other folders."


def _at_levels(folders: Iterable[Folder], levels: Sequence[int]) -> dict[Folder, str]:
    return {folder: "/".join(folder[n - 1] for n in levels) for folder in folders if len(folder) >= max(levels)}


def _class_paths(images: Counter[Folder]) -> dict[Folder, Folder]:
    """A folder with images of its own is a class, and its subfolders are part of it. A stray image doesn't count."""
    total = Counter[Folder]()
    for folder, count in images.items():
        total.update({folder[:depth]: count for depth in range(1, len(folder) + 1)})
    children = _children(images)
    holders = {
        folder
        for folder, count in images.items()
        if folder and (count > 2 or count >= 0.1 * total[folder] or len(children[folder]) == 1)
    }
    found = {f: next((f[:n] for n in range(1, len(f) + 1) if f[:n] in holders), None) for f in images}
    return {folder: path for folder, path in found.items() if path}


def _wrappers(paths: set[Folder]) -> int:
    """The number of folders that only wrap all the others."""
    depth = 0
    while paths and all(len(path) > depth + 1 for path in paths) and len({path[depth] for path in paths}) == 1:
        depth += 1
    return depth


def _leaves_or_parents(paths: set[Folder], top: int) -> dict[Folder, str]:
    """Step up from the leaves until the folders are classes."""
    cut = {path: _without_containers(path) for path in paths}
    while (nested := {path for path in cut.values() if len(path) > 1}) and not _are_classes(nested, top):
        cut = {path: _without_containers(own[:-1] or own) for path, own in cut.items()}
    return {path: own[-1] for path, own in cut.items()}


def _without_containers(path: Folder) -> Folder:
    while len(path) > 1 and is_container(path[-1]) and (is_person(path[0]) or not all(map(is_container, path[:-1]))):
        path = path[:-1]
    return path


def _are_classes(leaves: set[Folder], top: int) -> bool:
    """Leaves with names of their own are classes. Only children, and leaves that every parent repeats, are not."""
    uses, parents = Counter(path[-1] for path in leaves), {path[:-1] for path in leaves}
    in_containers = all(is_container(parent[-1]) for parent in parents)
    if len(parents) == len(leaves) and not (in_containers and 1 < len(uses) < len(leaves)):
        return False
    # What the leaves compete with: the nearest folders above them that could be classes.
    rivals = {path: _without_containers(path[:-1]) for path in leaves}
    names = {rival[-1] for rival in rivals.values()}
    if all(map(is_container, names)) or (in_containers and len(names) == 1):
        return True
    answer = None
    if max(uses.values()) == 1:
        answer = _are_unique_leaves_classes(rivals)
    elif min(uses.values()) > 1 and not in_containers and not _may_be_sources(names, set(uses)):
        answer = False
    if answer is not None:
        return answer
    example = min(leaves, key=lambda path: (-uses[path[-1]], path))
    upper, lower = top + len(rivals[example]), top + len(example)
    raise UserError(
        f"The images in {'/'.join(example)}/ could be of the class {rivals[example][-1]!r} or {example[-1]!r}. Give "
        f"--class-level {upper} for the first, {lower} for the second, or {upper},{lower} for both together."
    )


def _are_unique_leaves_classes(parents: dict[Folder, Folder]) -> bool | None:
    """None where they could as well number the subjects or clips of their parent's class."""
    names = [path[-1] for path in parents]
    if all(RANKS & set(words(name)) or re.fullmatch(r"n\d{8}", name) for name in names):
        return True
    numbered_parents = is_series(parent[-1] for parent in parents.values())
    if 2 * sum(map(is_serial, names)) > len(names):
        return None if numbered_parents else False
    if numbered_parents:
        return True
    only_numbered = all(
        re.search(r"\d", path[-1]) and set(words(path[-1])) <= set(words(parent[-1]))
        for path, parent in parents.items()
    )
    coded = all(re.search(r"\d{3}", name) and max(map(len, words(name)), default=0) <= 3 for name in names)
    return None if is_series(names) or only_numbered or coded else True


def _may_be_sources(parents: set[str], leaves: set[str]) -> bool:
    """Whether anything says that the repeated leaves are the classes, and their parents only where they came from."""
    if any(RANKS & set(words(name)) or VERDICTS & set(words(name)) for name in leaves):
        return True
    if 2 * sum(map(is_serial, parents)) > len(parents):
        return not is_series(leaves)
    variants = sum(bool(VARIANTS & set(words(name))) for name in parents)
    many_leaves = len(leaves) >= 2 * len(parents) and not is_series(leaves)
    return is_series(parents) or 2 * variants >= len(parents) or many_leaves
