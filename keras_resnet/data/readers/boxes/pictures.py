"""Find the picture that an annotation means, among the data's own files alone."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PureWindowsPath

from keras_resnet.data.class_names import as_text
from keras_resnet.data.readers.names import MASK, mentioned_split, splits_of, words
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
        if len(found) < 2:
            return found[0] if found else None
        *folders, name = map(plain, PureWindowsPath(written).parts)
        hints = {plain(source.stem), *words(source.stem), *map(plain, source.parent.parts)}

        def fit(path: Path) -> tuple[int, ...]:
            own = [plain(folder) for folder in path.parent.relative_to(self.root).parts]
            return (
                _shared(own[::-1], folders[::-1]),
                not any(DERIVED & set(words(folder)) for folder in path.parent.relative_to(self.root).parts),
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

    def _part_of_folder(self, folder: Path) -> str | None:
        if folder == self.root or not folder.is_relative_to(self.root):
            return None
        return self._part_of(folder.parent) or splits_of({folder.name, *self._siblings[folder.parent]}).get(folder.name)


def parts_by_name(files: Iterable[Path]) -> dict[Path, str | None]:
    """The split that each file's own name mentions, as `instances_val2017.json` does."""
    stems = {path: path.stem for path in files}
    together = splits_of(set(stems.values()))
    return {path: together.get(stem) or mentioned_split(stem) for path, stem in stems.items()}


def plain(name: str) -> str:
    return as_text(name).casefold()


def stem_of(name: str) -> str:
    stem, suffix = os.path.splitext(name)  # noqa: PTH122  (ten times as fast)
    return plain(stem if suffix.lower() in IMAGE_SUFFIXES else name)


def _shared(one: Iterable[str], other: Iterable[str]) -> int:
    return len(os.path.commonprefix([list(one), list(other)]))
