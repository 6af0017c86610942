"""Find the picture that an annotation means, among the data's own files alone."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from keras_resnet.data.class_names import as_text
from keras_resnet.data.readers.names import GENERIC, MASK, mentioned_split, splits_of, words
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES
from keras_resnet.errors import UserError

# Folders with these words hold other renderings of the photos, under the same names.
DERIVED = MASK | {"thumbnails", "thumbs", "visualization", "visualizations", "preview", "previews", "panoptic"}


class Pictures:
    """Written paths are only compared with the files that were listed, so none can lead out of the folder."""

    def __init__(self, root: Path, images: Iterable[Path]) -> None:
        self.root, self.images = root, list(images)
        self._by_stem, self._siblings = defaultdict(list), defaultdict(set)
        for path in self.images:
            self._by_stem[stem_of(path.name)].append(path)
        for folder in {path.parent for path in self.images}:
            for each in [folder, *folder.parents]:
                self._siblings[each.parent].add(each.name)
        self._names_above = cache(lambda folder: set(map(plain, folder.parts)))
        self._folder_names = {
            plain(name) for path in {p.parent for p in self.images} for name in path.relative_to(root).parts
        }
        self._part_of = cache(self._part_of_folder)

    def part(self, path: Path) -> str | None:
        """The split that a file's folders name."""
        return self._part_of(path.parent)

    def named(self, written: str) -> list[Path]:
        """The pictures of this name, in any folder and with any suffix."""
        return self._by_stem.get(stem_of(PureWindowsPath(written).name), [])

    def find(self, written: str, source: Path, part: str | None = None) -> Path | None:
        """Names often start again in each folder. `source` is the file that has the name, and `part` its split."""
        found = self.named(written)
        if not found:
            return None
        *folders, name = map(plain, PureWindowsPath(written).parts)
        found = [path for path in found if self._may_be_meant(path, folders, source)]
        if len(found) < 2:
            return found[0] if found else None
        hints = {plain(source.stem), *words(source.stem), *map(plain, source.parent.parts)}

        def fit(path: Path) -> tuple[int, ...]:
            own = [plain(folder) for folder in path.parent.relative_to(self.root).parts]
            return (
                _shared(own[::-1], folders[::-1]),
                self.part(path) == part,
                _shared(path.parent.parts, source.parent.parts),
                sum(folder in hints or plain(source.stem).endswith(f"_{folder}") for folder in own),
                plain(path.name) == name,
                path.name == PureWindowsPath(written).name or path.stem == PureWindowsPath(written).name,
                -len(own),
            )

        best = max(map(fit, found))
        first, *rivals = (path for path in found if fit(path) == best)
        for rival in rivals:
            if not filecmp.cmp(first, rival, shallow=False):
                raise UserError(f"{written!r} in {source} could be {first} or {rival}. Rename or move one of them.")
        return first

    def _may_be_meant(self, path: Path, folders: list[str], source: Path) -> bool:
        """Where a picture is missing, neither its mask nor a namesake in another split or folder stands in."""
        above = self._names_above(path.parent)
        if folders and folders[-1] in self._folder_names and folders[-1] not in above:
            return False
        if (part := self.part(source)) and self.part(path) not in (part, None):
            return False
        own = path.parent.name
        return path.parent == self.root or not is_derived(own) or own in source.parts or plain(own) in folders

    def _part_of_folder(self, folder: Path) -> str | None:
        if folder == self.root or not folder.is_relative_to(self.root):
            return None
        return self._part_of(folder.parent) or splits_of({folder.name, *self._siblings[folder.parent]}).get(folder.name)


def parts_by_name(files: Iterable[Path]) -> dict[Path, str | None]:
    """The split that each file's own name mentions, as `instances_val2017.json` does."""
    stems = {path: path.stem for path in files}
    together = splits_of(set(stems.values()))
    return {path: together.get(stem) or mentioned_split(stem) for path, stem in stems.items()}


@cache
def is_derived(folder: str) -> bool:
    found = set(words(folder))
    return bool(found & DERIVED) and found <= DERIVED | GENERIC | {"class", "object", "aug"}


def plain(name: str) -> str:
    return as_text(name).casefold()


def stem_of(name: str) -> str:
    stem, suffix = os.path.splitext(name)  # noqa: PTH122  (ten times as fast)
    return plain(stem if suffix.lower() in IMAGE_SUFFIXES else name)


def _shared(one: Iterable[str], other: Iterable[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
