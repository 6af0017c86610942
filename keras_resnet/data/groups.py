"""Join related images into groups: by what the readers say, and by their copies, names and thumbnails."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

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
NO_PAIRS = np.zeros((0, 2), int)

_GAP = r"[-_. ]+"
_CHANGE = (
    r"(aug(ment(ed|ation)?)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?|ation)?|crop(ped)?|tile|patch|blur(red)?|nois[ey]"
    r"|bright(ness|er)?|dark(er)?|contrast|zoom(ed)?|shift(ed)?|shear(ed)?|scaled|resized|gr[ae]y|copy|orig(inal)?)"
)
_DETAIL = r"([-_ ]?(\d+(?!\d)|deg|[hvxy]|lr|ud|tb|horizontal|vertical))"
_EXTENSION = r"[._](jpe?g|png|bmp|webp|tiff?|gif|heic)"
_VERSION = re.compile(rf"(({_EXTENSION})?(\.rf\.[0-9a-z]{{8,}}|{_GAP}{_CHANGE}{_DETAIL}{{0,3}}))+$|^({_CHANGE}{_GAP})+")
_FRAME = re.compile(
    r"(?P<clip>.*?)[-_. ]*(frame|(?<![a-z])(frm|slice))[-_. #]*(?P<number>\d+)(?![\d.]*[a-z]{2}).*"
    r"|(?P<video>.*[._](mp4|avi|mov|mkv|webm|mpe?g|m4v|wmv)|(.*[^a-z])?(video|vid|clip|seq|sequence|movie)[-_ ]?\d+)"
    r"[-_. #]+[a-z=]*[-_]?(?P<time>\d[\d._-]*)"
)
_SERIAL = re.compile(r"(?P<source>.*\d.*?)[-_. ]+[a-z]?\d+")
# Bare serial numbers count only where many sources share the images. A few are cameras, years or batches.
LEAST_SOURCES, LARGEST_SOURCE = 10, 0.2
MOST_VERSIONS = 10


@dataclass
class Groups:
    # For each split, each image's group, or "" where it stands alone.
    of: dict[str, np.ndarray] = field(default_factory=dict)
    # The groups with an image that overlaps one that an earlier run trained on.
    inherited: set[str] = field(default_factory=set)
    # Pairs of pictures that join training groups with the scored groups that show the same scene.
    overlaps: np.ndarray = field(default_factory=NO_PAIRS.copy)
    notes: list[str] = field(default_factory=list)


def find_groups(data: Dataset, pictures: np.ndarray) -> Groups:
    """`pictures` numbers the images of each split and then the inherited ones, and is the same for copies."""
    splits, guesses = data.splits, (data.options.group_column or "").lower() != "none"
    signatures = np.concatenate([*(split.signatures for split in splits.values()), data.inherited.signatures])
    _, first = np.unique(pictures, return_index=True)
    # Pairs of pictures that show one scene, and whether each is clear.
    links, clear = overlapping(signatures[first if guesses else first[:0]])
    links, found, overlaps = pictures[first[links]], Groups(), [NO_PAIRS]
    *by_split, inherited = np.split(pictures, np.cumsum(list(map(len, splits.values()))))
    own = dict(zip(splits, by_split, strict=True))
    both_ways, clear_both_ways = np.concatenate([links, links[:, ::-1]]), np.tile(clear, 2)
    near_inherited = both_ways[clear_both_ways & np.isin(both_ways[:, 1], inherited), 0]
    for part, split in splits.items():
        row_of = np.full(pictures.max() + 1, -1)
        row_of[own[part]] = np.arange(len(split))
        joiner, inside = _Joiner(data, split, own[part]), (row_of[links] >= 0).all(1)
        if guesses:
            joiner.join_by_names_and_overlap(row_of[links[inside]], clear[inside])
        for later in filter(splits.__contains__, ("val", "test") if part == "train" else ()):
            scored = dict(zip(own[later].tolist(), splits[later].names, strict=True))
            across = (row_of[both_ways[:, 0]] >= 0) & np.isin(both_ways[:, 1], own[later])
            met = zip(row_of[both_ways[across, 0]], both_ways[across, 1], clear_both_ways[across], strict=True)
            # An overlap counts if it is clear, or if both images are named as frames of one clip.
            pairs = [(row, other) for row, other, sure in met if sure or _one_clip(split.names[row], scored[other])]
            if len({other for _, other in pairs}) >= LEAKING_SHARE * len(splits[later]):
                rows, others = np.transpose(pairs)
                members = _same(joiner.ids)[np.isin(joiner.ids, joiner.ids[rows])]
                overlaps += [np.column_stack([own[part][rows], others]), own[part][members]]
        if part != "train":
            overlaps.append(own[part][_same(joiner.ids)])
        if guesses:
            joiner.join_by_palette()
        seen = row_of[np.setdiff1d(near_inherited, inherited)]
        found.of[part] = names = joiner.names(seen[seen >= 0])
        if part == "train":
            found.inherited, found.notes = set(names[seen[seen >= 0]]), joiner.describe()
    return replace(found, overlaps=np.concatenate(overlaps))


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
        clips = np.array(clips_of(names), object)
        originals = originals_of(names, [each.only_class if self.exclusive else "" for each in split.labels])
        before = self.ids
        for keys in originals, clips, sources_of(names):
            self._join("names", group_links(np.array(keys, object)))
        self.settled |= np.bincount(self.ids)[self.ids] > np.bincount(before)[before]
        if isinstance(split.store, np.ndarray):
            self._join("what they show", _same(turned_arrays(split.store, split.rows)))
        refused = self._join("what they show", overlaps[clear]) | self._join("what they show", overlaps)
        self.settled |= refused
        for clip in set(clips[refused]) - {""}:
            frames = sorted(np.flatnonzero(refused & (clips == clip)), key=lambda n: frame_number(names[n]))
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


# What files' names say of where their images came from. Each rule gives a key for each name, or "" for none.


def originals_of(names: Sequence[str], classes: Sequence[object]) -> list[str]:
    """The photo of which each is a version, as with x_jpg.rf.HASH.jpg or x_flip.jpg. Each class may have its own x."""
    keys = [f"{own} {_original(name)}" for own, name in zip(classes, names, strict=True)]
    plain = {key for key, name in zip(keys, names, strict=True) if _original(name) == _stem(name)}
    changed = Counter(key for key, name in zip(keys, names, strict=True) if _original(name) != _stem(name))
    # In apple_rot_57.jpg a bare word names a kind of photo, and the number counts those.
    kinds = {key for key, name in zip(keys, names, strict=True) if not re.search(r"\d", _original(name))} - plain
    return [key if changed[key] and (key not in kinds or changed[key] <= MOST_VERSIONS) else "" for key in keys]


def clips_of(names: Sequence[str]) -> list[str]:
    """The clip of which each is a frame, as with walk_frame_0012.jpg, walk_mp4-12.jpg or video3_0012.jpg."""
    found = [_FRAME.fullmatch(_original(name)) for name in names]
    return _by_folder(names, [each and (each["clip"] or each["video"] or "") for each in found])


def _one_clip(*names: str) -> bool:
    one, other = clips_of([name.rpartition("/")[2] for name in names])
    return one == other not in ("", "/")


def frame_number(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", _original(name))]


def sources_of(names: Sequence[str]) -> list[str]:
    """The id before a serial number, as with 0016E5_00390.jpg or p12-3.jpg."""
    found = [_SERIAL.fullmatch(_original(name)) for name in names]
    keys = _by_folder(names, [each and each["source"] for each in found])
    sizes = Counter(key for key, _ in set(zip(keys, map(_original, names), strict=True)) if key)
    shared = [size for size in sizes.values() if size > 1]
    return keys if len(shared) >= LEAST_SOURCES and max(shared) <= LARGEST_SOURCE * len(names) else [""] * len(names)


def _by_folder(names: Sequence[str], keys: Sequence[str | None]) -> list[str]:
    """One source may be filed under several classes. If a name is in two folders, though, each numbers its own."""
    folders = [name.rpartition("/")[0] for name in names]
    places = {(key, _original(name), folder) for key, name, folder in zip(keys, names, folders, strict=True) if key}
    repeated = {key for (key, _), count in Counter(place[:2] for place in places).items() if count > 1} | {""}
    return [
        "" if key is None else f"{folder}/{key}" if key in repeated else key
        for key, folder in zip(keys, folders, strict=True)
    ]


def _stem(name: str) -> str:
    return re.sub(r"\.[a-z]\w{1,3}$", "", name.rpartition("/")[2].lower())


def _original(name: str) -> str:
    return _VERSION.sub("", _stem(name))
