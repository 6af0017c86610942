"""A reading's image files as a data set: checked by their headers, and decoded when asked for."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_resnet.config.data import DataOptions
from keras_resnet.console import tracked
from keras_resnet.data.cache import TemporaryFolder
from keras_resnet.data.dataset import PARTS, Dataset, Split, match_name
from keras_resnet.data.decoding import is_16_bit, opened, upright_size
from keras_resnet.data.readers.folders import grouped_by_folders
from keras_resnet.data.readers.reading import Entry, Evidence, Reading
from keras_resnet.data.targets import Labels
from keras_resnet.errors import UnreadableImage, UserError


class PhotoFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = [str(path) for path in paths]
        # Holds on to the folder that an archive was unpacked into.
        self.folder: TemporaryFolder | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Path:
        return Path(self.paths[index])


def photo_dataset(reading: Reading, source: Path, options: DataOptions) -> Dataset:
    """The declared classes come first, in their order, and the others are sorted."""
    _leave_out_unlabelled(reading)
    listed, left_out = _without_linked_duplicates(grouped_by_folders(reading, options)), reading.left_out
    trained = sorted({label for entry in listed if entry.part in (None, "train") for label in entry.labels or ()})
    spelling = {label: match_name(label, trained) or label for label in reading.classes}
    rank = {name: index for index, name in enumerate(reading.declared)}
    used = reading.declared if reading.task else {spelling[label] for entry in listed for label in entry.labels or ()}
    class_names = tuple(sorted(used, key=lambda name: (rank.get(name, len(rank)), name)))
    number = {name: index for index, name in enumerate(class_names)}

    def numbers(labels: Sequence[str] | None) -> list[int]:
        return sorted({number[spelling[label]] for label in labels or () if label in spelling})

    usable, sizes, deep, unreadable = [], [], False, dict[int, str]()
    for entry in tracked("Checking files", listed, len(listed)):
        name = entry.name or reading.name(entry.path)
        try:
            with opened(entry.path) as image, entry.path.open("rb") as file:
                usable.append((entry, name, hashlib.file_digest(file, "sha256").hexdigest()[:32]))
                sizes.append(upright_size(image))
                deep = deep or is_16_bit(image)
        except UnreadableImage as error:
            left_out[name] = str(error)
            unreadable |= dict.fromkeys(numbers(entry.labels), name)
    if not usable:
        raise UserError(f"{source} has no usable image. For example, {name}: {left_out[name]}.")

    splits = {}
    for part in PARTS:
        if members := [each for each in usable if (each[0].part or "train") == part]:
            entries, names, digests = zip(*members, strict=True)
            labels = (e.target or Labels(numbers(e.labels), numbers(e.unsure)) for e in entries)
            files = PhotoFiles([entry.path for entry in entries])
            splits[part] = Split.whole(files, labels, names, digests, (entry.group for entry in entries))
    one_class = all(len(entry.labels or ()) == 1 and not entry.unsure for entry in listed)
    return Dataset(
        str(source),
        class_names,
        splits,
        np.array(sizes),
        task=reading.task or ("classify" if one_class else "multilabel"),
        photos=True,
        has_16_bit=deep,
        left_out=left_out,
        unreadable=unreadable,
        notes=(f"The labels are {reading.what}.", *reading.notes),
    )


def _leave_out_unlabelled(reading: Reading) -> None:
    """A whole folder of them goes under its own name."""
    labelled = {entry.path.parent for entry in reading.labelled} | {reading.root}
    rest = [entry for entry in reading.entries if entry.labels is None]
    counts, boxes = Counter(entry.path.parent for entry in rest), reading.evidence == Evidence.BOXES
    for entry in rest:
        if (folder := entry.path.parent) in labelled or counts[folder] == 1:
            reason = "has no annotation" if boxes else "has no label"
            reading.left_out.setdefault(entry.name or reading.name(entry.path), reason)
        else:
            reason = "without annotations" if boxes else "in no split, class folder or list"
            reading.left_out[f"{reading.name(folder)}/"] = f"{counts[folder]} images {reason}"


def _without_linked_duplicates(entries: list[Entry]) -> list[Entry]:
    """A folder that links reach a second time in one split counts once, where it really is."""
    first: dict[tuple[Path, str | None], Path] = {}
    folders = {(entry.path.parent, entry.part or "") for entry in entries}
    for _, folder, part in sorted((sum(p.is_symlink() for p in [f, *f.parents]), f, part) for f, part in folders):
        first.setdefault((folder.resolve(), part or None), folder)
    kept = {(folder, part) for (_, part), folder in first.items()}
    return [entry for entry in entries if (entry.path.parent, entry.part) in kept]
