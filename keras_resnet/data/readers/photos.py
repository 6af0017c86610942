"""Listed image files as a data set: checked by their headers, and decoded when asked for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_resnet.console import progress
from keras_resnet.data.class_names import match_name
from keras_resnet.data.dataset import PARTS, Dataset, Split
from keras_resnet.data.decoding import is_16_bit, opened, upright_size
from keras_resnet.data.store import TemporaryFolder
from keras_resnet.errors import UnreadableImage, UserError


@dataclass(frozen=True)
class ImageEntry:
    path: Path
    name: str
    # None where nothing has labelled the image.
    labels: tuple[str, ...] | None
    part: str | None = None
    # The patient or other source that must stay on one side of a split.
    group: str = ""


class PhotoFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = [str(path) for path in paths]
        # Holds on to the folder that an archive was unpacked into.
        self.folder: TemporaryFolder | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Path:
        return Path(self.paths[index])


def from_listing(
    listed: Sequence[ImageEntry], source: str, left_out: dict[str, str], notes: Sequence[str], order: Sequence[str] = ()
) -> Dataset:
    """The classes in `order` come first, in that order, and the others are sorted."""
    trained = sorted({label for entry in listed if entry.part in (None, "train") for label in entry.labels or ()})
    written = {label for entry in listed for label in entry.labels or ()}
    spelling = {label: match_name(label, trained) or label for label in written}
    rank = {name: index for index, name in enumerate(order)}
    class_names = tuple(sorted(set(spelling.values()), key=lambda name: (rank.get(name, len(order)), name)))
    position = {label: class_names.index(name) for label, name in spelling.items()}

    usable, sizes, deep, unreadable = [], [], False, dict[int, str]()
    with progress("Checking files", len(listed)) as bar:
        for entry in listed:
            try:
                with opened(entry.path) as image, entry.path.open("rb") as file:
                    usable.append((entry, hashlib.file_digest(file, "sha256").hexdigest()[:32]))
                    sizes.append(upright_size(image))
                    deep = deep or is_16_bit(image)
            except UnreadableImage as error:
                left_out[entry.name] = str(error)
                unreadable |= {position[label]: entry.name for label in entry.labels or ()}
            bar.update()
    if not usable:
        raise UserError(f"{source} has no usable image. For example, {listed[0].name}: {left_out[listed[0].name]}.")

    splits = {}
    for part in PARTS:
        if members := [pair for pair in usable if (pair[0].part or "train") == part]:
            entries, digests = zip(*members, strict=True)
            files, labels = (
                PhotoFiles([entry.path for entry in entries]),
                (sorted({position[label] for label in e.labels or ()}) for e in entries),
            )
            splits[part] = Split.whole(files, labels, (e.name for e in entries), digests, (e.group for e in entries))
    return Dataset(
        source,
        class_names,
        splits,
        np.array(sizes),
        task="classify" if all(len(entry.labels or ()) == 1 for entry in listed) else "multilabel",
        photos=True,
        deep=deep,
        left_out=left_out,
        unreadable=unreadable,
        notes=tuple(notes),
    )
