"""Labelled images in splits, whatever they came from, and how their classes are matched to a model's."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.config.data import DataOptions, SplitOptions
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.stored import DataRecord
from keras_resnet.data.copies import SIGNATURE, TrainingImages
from keras_resnet.data.decoding import ImageSource, load_pixels
from keras_resnet.data.targets import Labels, Target, as_targets, classes_in, renumbered, unsure_classes_in
from keras_resnet.errors import UserError

PARTS = ("train", "val", "test")
# Pictures count as elongated where a crop would lose this much of more than this share of them.
CROP_LOSS, ELONGATED_SHARE = 0.4, 0.1


class Images(Protocol):
    """Indexed images: pixels of shape (height, width, channels), or files to decode. A NumPy array is one kind."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@dataclass(frozen=True)
class Split:
    """Some rows of a store of images. The store is shared, never copied."""

    store: Images
    rows: np.ndarray
    # Each image's `Target`. All are of one type.
    labels: np.ndarray
    names: np.ndarray
    # Of each file's or array row's bytes.
    digests: np.ndarray
    # Each image's patient or other group, or "". Once prepared, it also joins copies, frames and changed versions.
    groups: np.ndarray
    # For finding copies: one for each image of the store, once those have been decoded.
    store_signatures: np.ndarray = field(default_factory=lambda: np.zeros(0, SIGNATURE))

    @classmethod
    def whole(
        cls,
        store: Images,
        labels: Iterable[Target | int | Iterable[int]],
        names: Iterable[str],
        digests: Iterable[str],
        groups: Iterable[str] = (),
    ) -> "Split":
        texts = (np.fromiter(each, object) for each in (names, digests, list(groups) or [""] * len(store)))
        return cls(store, np.arange(len(store)), as_targets(labels), *texts)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def target_type(self) -> type[Target]:
        return type(self.labels[0]) if len(self) else Labels

    @property
    def signatures(self) -> np.ndarray:
        return self.store_signatures[self.rows]

    def source(self, index: int) -> ImageSource:
        return self.store[self.rows[index]]

    def image(self, index: int) -> np.ndarray:
        return load_pixels(self.source(index))

    def array_of(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """The whole store, if it is one array of images with this shape."""
        return self.store if isinstance(self.store, np.ndarray) and self.store.shape[1:] == shape else None

    def take(self, chosen: np.ndarray | Sequence[int]) -> "Split":
        columns = ("rows", "labels", "names", "digests", "groups")
        return replace(self, **{name: getattr(self, name)[chosen] for name in columns})

    def followed_by(self, other: "Split") -> "Split":
        columns = ("labels", "names", "digests", "groups", "signatures")
        joined = (np.concatenate([getattr(self, name), getattr(other, name)]) for name in columns)
        return Split(_Joined(self, other), np.arange(len(self) + len(other)), *joined)

    def named(self, names: Iterable[str]) -> "Split":
        """The rows of these names that are here, in the order of the names."""
        position = {name: index for index, name in enumerate(self.names)}
        return self.take(np.array([position[name] for name in names if name in position], int))

    def sample(self, count: int, seed: int = 0) -> "Split":
        """Up to `count` rows, drawn the same way each time."""
        return self.take(np.random.default_rng(seed).permutation(len(self))[:count])


@dataclass(frozen=True)
class _Joined:
    first: Split
    second: Split

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, index: int) -> ImageSource:
        return self.first.source(index) if index < len(self.first) else self.second.source(index - len(self.first))


@dataclass(frozen=True)
class Dataset:
    source: str
    class_names: tuple[str, ...]
    splits: dict[str, Split]
    # The images' heights and widths, as rows. One row serves where they are all alike.
    sizes: np.ndarray
    channels: int = 3
    # The name of the task that the labels call for.
    task: str = "classify"
    # Whether training starts from pretrained weights by default.
    photos: bool = False
    has_16_bit: bool = False
    # False where the labels are bare numbers, which stand for a model's classes by position.
    named: bool = True
    options: DataOptions = field(default_factory=DataOptions)
    # How the data was read, for the log.
    notes: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    # For each class with files that can't be read, the name of one.
    unreadable: dict[int, str] = field(default_factory=dict)

    # The rest is set when the data is prepared for training.
    preprocessing: Preprocessing | None = None
    flip: bool = True
    # Whether the validation split is ours, not the user's, so that a head may be fitted on it and scored out of fold.
    may_fit_val: bool = False
    # Whether random crops must leave nearly all of each picture.
    keep_whole: bool = False
    files: dict[str, str] = field(default_factory=dict)
    inherited: TrainingImages = field(default_factory=TrainingImages)
    # Whether the earlier run's head is carried over to these other classes. `inherited` then has its images too.
    carries_head: bool = False
    # Test images that an earlier run trained on, and pictures filed under two classes.
    copies: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int] | None:
        """The shape that all images share, if they do."""
        height, width = self.sizes[0].tolist()
        return (height, width, self.channels) if (self.sizes == self.sizes[0]).all() else None

    @property
    def is_large(self) -> bool:
        """Whether the images call for a four-stage net."""
        return self.shape is None or max(self.shape[:2]) > SMALL_IMAGE

    def needs_whole_pictures(self, height: int, width: int) -> bool:
        """Whether a crop to this input's aspect would change the targets, or lose much of the pictures."""
        if not all(split.target_type.survives_crop for split in self.splits.values()):
            return True
        aspects = self.sizes[:, 0] * width / (self.sizes[:, 1] * height)
        return bool((np.minimum(aspects, 1 / aspects) < 1 - CROP_LOSS).mean() > ELONGATED_SHARE)

    def with_splits(self, **splits: Split) -> "Dataset":
        return replace(self, splits={name: split for name, split in (self.splits | splits).items() if len(split)})

    def with_recorded_split(self, names: dict[str, list[str]], left_out: Mapping[str, str] | None = None) -> "Dataset":
        """Validation images are the data's own, or were held out from its training images.

        The test split loses the images that the run `left_out` for being related to its training images.
        """
        recorded = {part: split.take(split.rows[:0]) for part, split in self.splits.items() if part != "test"}
        if left_out and (test := self.splits.get("test")):
            recorded["test"] = test.take(np.array([not left_out.get(n, "").endswith("(train)") for n in test.names]))
        for part, wanted in names.items():
            found = [self.splits[pool].named(wanted) for pool in (part, "train") if pool in self.splits]
            recorded |= {part: max(found, key=len)} if found else {}
        return self.with_splits(**recorded)

    def manifest(self) -> dict[str, str]:
        """A short digest of each file's split, class, group and content. A split of arrays counts as one file."""
        files: dict[str, list[tuple[object, ...]]] = {}
        for part, split in self.splits.items():
            for name, target, *rest in zip(split.names, split.labels, split.groups, split.digests, strict=True):
                key = name.rpartition("[")[0] if name.endswith("]") else name
                files.setdefault(key, []).append((part, *target.manifest(self.class_names), *rest))
        return {name: digest(ascii(facts).encode())[:12] for name, facts in files.items()}

    def record(self) -> DataRecord:
        content = [
            (part, [target.fingerprint() for target in split.labels], split.digests.tolist())
            for part, split in sorted(self.splits.items())
        ]
        return DataRecord(
            source=self.source,
            options=SplitOptions.of(self.options.given(SplitOptions)),
            fingerprint=digest(ascii((self.class_names, content)).encode()),
            counts={part: len(split) for part, split in self.splits.items()},
            left_out=self.left_out,
            copies=self.copies,
            conflicts=self.conflicts,
        )


def as_text(name: str) -> str:
    # macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def match_name(name: str, known: Sequence[str]) -> str | None:
    """The known name that `name` stands for: itself, or the only one that differs just in case or accent coding."""
    if name in known:
        return name
    alike = [other for other in known if as_text(other).casefold() == as_text(name).casefold()]
    return alike[0] if len(alike) == 1 else None


def model_positions(dataset: Dataset, labels: Iterable[int], names: Sequence[str]) -> dict[int, int]:
    """Where each of these labels is among the model's classes, matched by name. Those that it lacks are left out."""
    by_position = not dataset.named and not all(name.isdigit() for name in names)
    # ImageNet's names list synonyms after commas, and a folder is named by the first.
    short = [name.split(",")[0] for name in names]
    position = {}
    for label in labels:
        name = dataset.class_names[label]
        if by_position and int(name) < len(names):
            position[label] = int(name)
        elif known := match_name(name, names):
            position[label] = names.index(known)
        elif (known := match_name(name, short)) and short.count(known) == 1:
            position[label] = short.index(known)
    return position


def model_labels(dataset: Dataset, split: Split, names: Sequence[str]) -> np.ndarray:
    """The split's labels as positions among the model's classes."""
    present = classes_in(split.labels)
    position = model_positions(dataset, present | unsure_classes_in(split.labels), names)
    if missing := present - position.keys():
        name = dataset.class_names[min(missing)]
        some = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
        raise UserError(f"The model has no class {name!r}. Rename or remove it; the model's classes are {some}.")
    return renumbered(split.labels, position)


def relabelled(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """The same images under a model's classes."""
    splits = {part: replace(s, labels=model_labels(dataset, s, names)) for part, s in dataset.splits.items()}
    return replace(dataset, class_names=tuple(names), splits=splits)
