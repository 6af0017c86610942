"""Work out which folders are splits and which are classes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from keras_resnet.data.class_names import match_name
from keras_resnet.data.readers.names import is_container, is_person, split_of, words
from keras_resnet.errors import UserError

# A folder, as the names that lead to it from the data's root.
Folder = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    """What a folder's path says of its images. `below` is the path without its split folders."""

    part: str | None
    below: Folder

    @property
    def group(self) -> str:
        return next((name for name in self.below[1:] if is_person(name)), "")


def find_splits(folders: Collection[Folder]) -> dict[Folder, Place]:
    children = _children(folders)
    places = {}
    splits = {parent: _splits_among(parent, children) for parent in children}
    for folder in folders:
        parts = [splits[folder[:depth]].get(name) for depth, name in enumerate(folder)]
        below = tuple(name for name, part in zip(folder, parts, strict=True) if not part)
        places[folder] = Place(next(filter(None, parts), None), below)
    return places


def _splits_among(parent: Folder, children: dict[Folder, set[str]]) -> dict[str, str]:
    names = sorted(children[parent])
    found = {name: part for name in names if (part := split_of(name, names))}
    # An archive unpacked into a folder of its own name repeats it.
    if parent[-1:] == tuple(names):
        return dict.fromkeys(names, "train") if split_of(parent[-1]) or _is_beside_a_split(parent, children) else {}
    # `train` may also be a class, beside `bus` and `car`. A split holds class folders, or stands among splits.
    others = [name for name in names if name not in found and not is_container(name)]
    holds_classes = any(not is_container(child) for name in found for child in children.get((*parent, name), ()))
    return found if holds_classes or not others or len(set(found.values())) > len(others) else {}


def _is_beside_a_split(folder: Folder, children: dict[Folder, set[str]]) -> bool:
    return folder[-1] in _splits_among(folder[:-1], children)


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
    """The leaves are the classes, unless they are mere containers, only children, or the same in every parent."""
    cut = {path: _without_containers(path) for path in paths}
    while nested := {path for path in cut.values() if len(path) > 1}:
        leaves, parents = Counter(path[-1] for path in nested), {path[:-1] for path in nested}
        if len(parents) < len(nested) and not _parents_are_classes(nested, leaves, parents, top):
            break
        cut = {path: own[:-1] or own for path, own in cut.items()}
    return {path: own[-1] for path, own in cut.items()}


def _without_containers(path: Folder) -> Folder:
    while len(path) > 1 and is_container(path[-1]) and not all(map(is_container, path[:-1])):
        path = path[:-1]
    return path


def _parents_are_classes(nested: set[Folder], leaves: Counter[str], parents: set[Folder], top: int) -> bool:
    if all(is_container(parent[-1]) for parent in parents):
        return False
    numbered_parents, numbered_leaves = _is_series(parent[-1] for parent in parents), _is_series(leaves)
    if min(leaves.values()) > 1 and (numbered_leaves or not numbered_parents):
        return True
    if max(leaves.values()) == 1 and (numbered_parents or any(map(words, leaves))):
        return False
    example = min(nested, key=lambda path: (-leaves[path[-1]], path))
    level = top + len(example)
    raise UserError(
        f"The images in {'/'.join(example)}/ could be of the class {example[-2]!r} or {example[-1]!r}. Give "
        f"--class-level {level - 1} for the first, {level} for the second, or {level - 1},{level} for both together."
    )


def _is_series(names: Iterable[str]) -> bool:
    """Whether the names differ in their numbers alone."""
    return len({tuple(words(name)) for name in names}) == 1
