"""Join related images into groups: by what the readers say, and by their copies, names and thumbnails."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import threadpool_limits

from keras_resnet.config.data import DataOptions
from keras_resnet.data import name_groups
from keras_resnet.data.copies import JOINED, TrainingImages, connected
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.similarity import overlapping, same_palette, turned_arrays
from keras_resnet.data.targets import images_by_class

# A set with this share of a class is no group: nothing would be left to learn the class from.
NEARLY_ALL = 0.9
# Shared colours are weaker evidence, and a class may simply have its own.
MOST = 0.75
# A pair and up to this share of unrelated images have a partner of nearly the same colours.
BY_CHANCE = 0.1
# The share of scored images that must overlap training images before those go. A few do by chance.
LEAKING_SHARE = 0.03
# A clip that is a whole class is cut into this many stretches, so that only their ends are shared.
STRETCHES = 7


@dataclass
class Groups:
    # For each split, the group of each image's name, or "" where it stands alone.
    of: dict[str, dict[str, str]] = field(default_factory=dict)
    # The groups with an image that overlaps one that an earlier run trained on.
    inherited: set[str] = field(default_factory=set)
    # The training images that show the same scene as one in the data's own validation or test split, with that one.
    leaks: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_groups(data: Dataset, pictures: np.ndarray) -> Groups:
    """`pictures` numbers the images of each split and then the inherited ones, and is the same for copies."""
    # The matrices are small and the chunks have their own threads. On a busy machine BLAS's made it 14 times as slow.
    with threadpool_limits(1, "blas"):
        return _find_groups(data, pictures)


def _find_groups(data: Dataset, pictures: np.ndarray) -> Groups:
    splits, guesses = data.splits, _may_guess(data.options)
    signatures = np.concatenate([*(split.signatures for split in splits.values()), data.inherited.signatures])
    _, first = np.unique(pictures, return_index=True)
    links, clear = overlapping(signatures[first if guesses else first[:0]])
    links, starts = pictures[first[links]], np.cumsum([0, *map(len, splits.values())])
    own = {part: pictures[start : start + len(splits[part])] for part, start in zip(splits, starts, strict=False)}
    found = Groups()
    for part, split in splits.items():
        row_of = np.full(pictures.max() + 1, -1)
        row_of[own[part]] = np.arange(len(split))
        inside = (row_of[links] >= 0).all(1)
        joiner = _Joiner(data, split, own[part])
        if guesses:
            joiner.join_by_names_and_overlap(row_of[links[inside]], clear[inside])
        if part == "train":
            for later in ("val", "test"):
                if later in splits:
                    found.leaks |= _leaks(split, joiner.ids, row_of, links, clear, splits[later], own[later], later)
        if guesses:
            joiner.join_by_palette()
        seen = np.concatenate([links[clear], links[clear, ::-1]])
        seen = row_of[seen[np.isin(seen[:, 1], pictures[starts[-1] :]), 0]]
        seen = seen[(seen >= 0) & ~np.isin(own[part][seen], pictures[starts[-1] :])]
        names = joiner.names(seen)
        found.of[part] = dict(zip(split.names, names, strict=True))
        if part == "train":
            found.inherited, found.notes = set(names[seen]), joiner.describe()
    return found


def _may_guess(options: DataOptions) -> bool:
    return (options.group_column or "").lower() != "none"


def group_links(groups: np.ndarray) -> np.ndarray:
    """Pairs of rows that join the images of each group."""
    first: dict[str, int] = {}
    pairs = [(row, first.setdefault(g, row)) for row, names in enumerate(groups) for g in names.split(JOINED) if g]
    return np.array(pairs, int).reshape(-1, 2)


def in_groups_of(groups: np.ndarray, earlier: TrainingImages) -> np.ndarray:
    return np.array([not earlier.groups.isdisjoint(names.split(JOINED)) for names in groups], bool)


def _same(keys: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.column_stack([np.arange(len(keys)), first[inverse]])


class _Joiner:
    """One split's groups as they grow. `ids` has the same number for the images of a group."""

    def __init__(self, data: Dataset, split: Split, pictures: np.ndarray) -> None:
        self.split, self.class_names = split, data.class_names
        self.ids = np.arange(len(split))
        self.causes: list[str] = []
        self.one_scene: set[int] = set()
        # The images of which colours can tell nothing more.
        self.settled = split.groups != ""
        # Among boxes and several labels, a rare class may well be in one clip alone.
        self.exclusive = all(target.only_class is not None for target in split.labels)
        self.classes = {
            label: np.unique(rows)
            for label, rows in images_by_class(split.labels).items()
            if self.exclusive or len(set(rows)) >= len(split) / 5
        }
        self._join("the data's own groups", group_links(split.groups), None)
        self._join("copies", _same(pictures), None)

    def join_by_names_and_overlap(self, overlaps: np.ndarray, clear: np.ndarray) -> None:
        split, names = self.split, self.split.names.tolist()
        clips = np.array(name_groups.clips(names), object)
        originals = name_groups.originals(names, [each.only_class if self.exclusive else "" for each in split.labels])
        before = self.ids
        for keys in originals, clips, name_groups.sources(names):
            self._join("names", group_links(np.array(keys, object)))
        self.settled |= np.bincount(self.ids)[self.ids] > np.bincount(before)[before]
        if isinstance(split.store, np.ndarray):
            self._join("what they show", _same(turned_arrays(split.store, split.rows)))
        refused = self._join("what they show", overlaps[clear]) | self._join("what they show", overlaps)
        self.settled |= refused
        for clip in set(clips[refused]) - {""}:
            frames = sorted(np.flatnonzero(refused & (clips == clip)), key=lambda n: name_groups.frame_number(names[n]))
            self._join("names", np.array(frames)[_same(np.arange(len(frames)) * STRETCHES // len(frames))])
        self.one_scene = {label for label, rows in self.classes.items() if refused[rows].mean() >= NEARLY_ALL}

    def join_by_palette(self) -> None:
        pairs, labels = same_palette(self.split.signatures), self.split.labels
        alike = np.array([labels[one].agrees_with(labels[other]) for one, other in pairs], bool)
        pairs = pairs[alike & ~self.settled[pairs].any(1) & (self.ids[pairs[:, 0]] != self.ids[pairs[:, 1]])]
        if len(np.unique(self.ids[pairs])) > 2 + BY_CHANCE * len(np.unique(self.ids[~self.settled])):
            self._join("what they show", pairs, MOST)

    def _join(self, cause: str, pairs: np.ndarray, limit: float | None = NEARLY_ALL) -> np.ndarray:
        """Join the pairs, but not into a set that holds `limit` of a class. Give the mask of such sets' images."""
        joined = connected(len(self.ids), *self.ids[pairs].T)[self.ids]
        refused = np.zeros(len(joined), bool)
        if limit and len(pairs):
            counted = (np.unique(joined[rows], return_counts=True) for rows in self.classes.values())
            large = [ids[counts >= max(2, limit * counts.sum())] for ids, counts in counted]
            refused = np.isin(joined, np.concatenate([joined[:0], *large]))
        ids = np.unique(np.where(refused, -1 - self.ids, joined), return_inverse=True)[1]
        if ids.max() < self.ids.max() and cause not in self.causes:
            self.causes.append(cause)
        self.ids = ids
        return refused & np.isin(joined, joined[pairs])

    def names(self, also: np.ndarray) -> np.ndarray:
        """The data's own names for a group, or else one from its content, which no other data set can have."""
        members = defaultdict(list)
        for row, group in enumerate(self.ids.tolist()):
            members[group].append(row)
        names, needed = np.full(len(self.ids), "", object), set(self.ids[also].tolist())
        for group, rows in members.items():
            if given := {self.split.groups[row] for row in rows} - {""}:
                names[rows] = JOINED.join(sorted(given))
            elif len(rows) > 1 or group in needed:
                names[rows] = "#" + hashlib.sha256(min(self.split.digests[rows]).encode()).hexdigest()[:16]
        return names

    def describe(self) -> list[str]:
        sizes, notes = Counter(self.ids.tolist()), []
        if shared := [size for size in sizes.values() if size > 1]:
            example = self.split.names[self.ids == sizes.most_common(1)[0][0]]
            notes.append(
                f"{sum(shared):,} related images stay together in {len(shared):,} group{'s' * (len(shared) > 1)}, "
                f"by {' and '.join(self.causes)}. The largest has {len(example):,}, "
                f"such as {example[0]} and {example[1]}."
            )
        if self.one_scene:
            notes.append(
                f"Nearly all images of {self.class_names[min(self.one_scene)]!r} show one scene, "
                "so validation can't tell how the model does on another."
            )
        return notes


def _leaks(
    train: Split,
    ids: np.ndarray,
    row_of: np.ndarray,
    links: np.ndarray,
    clear: np.ndarray,
    later: Split,
    pictures: np.ndarray,
    part: str,
) -> dict[str, str]:
    """The training groups that overlap an image of a later split, either clearly or under the name of one clip."""
    later_rows, found = dict(zip(pictures.tolist(), later.names, strict=True)), {}
    affected = set()
    for (one, other), is_clear in zip([*links.tolist(), *links[:, ::-1].tolist()], np.tile(clear, 2), strict=True):
        if row_of[one] >= 0 and other in later_rows:
            own, its = name_groups.clips(
                [name.rpartition("/")[2] for name in (train.names[row_of[one]], later_rows[other])]
            )
            if is_clear or own == its not in ("", "/"):
                found[ids[row_of[one]]] = f"in one group with {later_rows[other]} ({part})"
                affected.add(other)
    if len(affected) < LEAKING_SHARE * len(later):
        return {}
    return {name: found[group] for name, group in zip(train.names, ids, strict=True) if group in found}
