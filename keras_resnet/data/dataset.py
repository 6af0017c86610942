"""Labelled images in splits, whatever they came from."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.config.stored import DataRecord
from keras_resnet.data.decoding import ImageSource, load_pixels

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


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
    labels: np.ndarray
    names: np.ndarray
    digests: np.ndarray

    @classmethod
    def whole(cls, store: Images, labels: Iterable[int], names: Iterable[str], digests: Iterable[str]) -> "Split":
        rows = np.arange(len(store))
        return cls(store, rows, np.fromiter(labels, np.int64), np.fromiter(names, object), np.fromiter(digests, object))

    def __len__(self) -> int:
        return len(self.rows)

    def source(self, index: int) -> ImageSource:
        return self.store[self.rows[index]]

    def image(self, index: int) -> np.ndarray:
        return load_pixels(self.source(index))

    def array_of(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """The whole store, if it is one array of images with this shape."""
        return self.store if isinstance(self.store, np.ndarray) and self.store.shape[1:] == shape else None

    def take(self, chosen: np.ndarray | Sequence[int]) -> "Split":
        return Split(self.store, self.rows[chosen], self.labels[chosen], self.names[chosen], self.digests[chosen])

    def sample(self, count: int, seed: int = 0) -> "Split":
        """Up to `count` rows, drawn the same way each time."""
        return self.take(np.random.default_rng(seed).permutation(len(self))[:count])


@dataclass(frozen=True)
class Dataset:
    source: str
    class_names: tuple[str, ...]
    splits: dict[str, Split]
    # The shape that all images share, if they do.
    shape: tuple[int, int, int] | None = None
    photos: bool = False
    # False where the labels are bare numbers, which stand for a model's classes by position.
    named: bool = True
    flip: bool = True
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def is_large(self) -> bool:
        """Whether the images call for a four-stage net."""
        return self.shape is None or max(self.shape[:2]) > SMALL_IMAGE

    def with_splits(self, **splits: Split) -> "Dataset":
        return replace(self, splits={name: split for name, split in (self.splits | splits).items() if len(split)})

    def copies(self) -> list[str]:
        """Images that stand in more than one split."""
        first: dict[str, tuple[str, str]] = {}
        found = []
        for part, split in self.splits.items():
            for name, content in zip(split.names, split.digests, strict=True):
                first_part, first_name = first.setdefault(content, (part, name))
                if first_part != part:
                    found.append(f"{name} ({part}) is a copy of {first_name} ({first_part})")
        return found

    def record(self) -> DataRecord:
        content = [(part, s.labels.tolist(), s.digests.tolist()) for part, s in sorted(self.splits.items())]
        return DataRecord(
            source=self.source,
            fingerprint=digest(ascii((self.class_names, content)).encode()),
            counts={part: len(split) for part, split in self.splits.items()},
            left_out=self.left_out,
            copies=tuple(self.copies()),
        )


def are_glyphs(class_names: Iterable[str]) -> bool:
    """Classes named by single digits or letters are taken for writing, which a mirror changes."""
    return all(len(name) == 1 for name in class_names)
