"""Listed image files as a data set: checked by their headers, and decoded when asked for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keras_resnet.console import progress
from keras_resnet.data.class_names import match_name
from keras_resnet.data.dataset import Dataset, Split, are_glyphs
from keras_resnet.data.decoding import opened
from keras_resnet.errors import UnreadableImage, UserError


@dataclass(frozen=True)
class Listed:
    path: Path
    name: str
    label: str
    part: str


class PhotoFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = [str(path) for path in paths]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Path:
        return Path(self.paths[index])


def from_listing(listed: Sequence[Listed], source: str, left_out: dict[str, str]) -> Dataset:
    usable, sizes = [], set()
    with progress("Checking files", len(listed)) as bar:
        for entry in listed:
            try:
                with opened(entry.path) as image, entry.path.open("rb") as file:
                    usable.append((entry, hashlib.file_digest(file, "sha256").hexdigest()[:32]))
                    sizes.add((image.height, image.width, 3))
            except UnreadableImage as error:
                left_out[entry.name] = str(error)
            bar.update()
    if not usable:
        name, reason = list(left_out.items())[-1]
        raise UserError(f"{source} has no usable image. For example, {name}: {reason}.")

    trained = sorted({entry.label for entry, _ in usable if entry.part == "train"})
    spelling = {label: match_name(label, trained) or label for label in {entry.label for entry, _ in usable}}
    class_names = tuple(sorted(set(spelling.values())))
    position = {label: class_names.index(name) for label, name in spelling.items()}
    splits = {}
    for part in ("train", "val", "test"):
        if members := [pair for pair in usable if pair[0].part == part]:
            entries, digests = zip(*members, strict=True)
            files = PhotoFiles([entry.path for entry in entries])
            splits[part] = Split.whole(files, (position[e.label] for e in entries), (e.name for e in entries), digests)
    shape = sizes.pop() if len(sizes) == 1 else None
    return Dataset(source, class_names, splits, shape, photos=True, flip=not are_glyphs(class_names), left_out=left_out)
