"""Find the file that a list or an annotation means, however its path was written."""

import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from keras_resnet.data.readers.names import folded, is_generic, mentioned_split, splits_of, words
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES
from keras_resnet.errors import UserError

SUFFIXES = re.compile(f"(?<=.)({'|'.join(map(re.escape, [*IMAGE_SUFFIXES, '.xml', '.json', '.txt']))})+$")


class Mention(NamedTuple):
    """A path, name or id, with the file that has it, and what else that says of the image."""

    written: str
    source: Path
    part: str | None = None
    label: str = ""


class FileIndex:
    """Written paths are only compared with the files that were listed, so none can lead out of the data."""

    def __init__(self, root: Path, files: Callable[[], Iterable[Path]]) -> None:
        self.root, self._list = root, files
        self._part_of = cache(self._part_of_folder)
        self._folders = cache(lambda folder: tuple(map(folded, folder.relative_to(root).parts)))

    @cached_property
    def files(self) -> list[Path]:
        return list(self._list())

    def part(self, path: Path) -> str | None:
        """The split that a file's folders name."""
        return self._part_of(path.parent)

    def candidates(self, written: str, *, ids: bool = False) -> tuple[list[Path], int]:
        """The files of this name that lie in the most of the written folders, and how many those are.

        With `ids`, a number may have lost its leading zeros or gained ".0", as in a spreadsheet.
        """
        *folders, name = _parts(written)
        stem, found, depth = SUFFIXES.sub("", name), list[Path](), 0
        for count in range(len(folders) + 1):
            if not (deeper := self._by_ending.get((*folders[len(folders) - count :], _as_id(stem)))):
                break
            found, depth = deeper, count
        if not stem[:1].isdigit():
            return found, depth
        return [path for path in found if SUFFIXES.sub("", folded(path.name)) == stem] or found * ids, depth

    def find(self, mentions: Sequence[Mention], *, ids: bool = False) -> list[Path | None]:
        """Names often start again in each folder, so a source's other mentions show where its files lie."""
        found = [self.candidates(each.written, ids=ids) for each in mentions]
        depths, in_own_split, votes = defaultdict(list), defaultdict(list), Counter[tuple[Path, Path]]()
        for each, (paths, depth) in zip(mentions, found, strict=True):
            if paths:
                depths[each.source].append(depth)
                in_own_split[each.source, each.part].append(any(self.part(path) == each.part for path in paths))
                votes.update((each.source, path.parent) for path in paths)
        usual_depth = {source: median_high(values) for source, values in depths.items()}
        stays_in_split = {key: key[1] and median_high(values) for key, values in in_own_split.items()}

        def is_namesake(each: Mention, path: Path, depth: int) -> bool:
            """Where a file is missing, one in another folder or split must not stand in for it."""
            needed = min(usual_depth[each.source], len(_parts(each.written)) - 1, len(self._folders(path.parent)))
            elsewhere = stays_in_split[each.source, each.part] and self.part(path) not in (each.part, None)
            return depth < needed or bool(elsewhere)

        return [
            self._best(each, [path for path in paths if not is_namesake(each, path, depth)], votes)
            for each, (paths, depth) in zip(mentions, found, strict=True)
        ]

    def beside(self, files: Sequence[Path]) -> list[Path | None]:
        """The image that each of these files is named after."""
        return self.find([Mention(str(p.relative_to(self.root)), p.parent, self.part(p)) for p in files])

    def _best(self, mention: Mention, paths: list[Path], votes: Counter[tuple[Path, Path]]) -> Path | None:
        if len(paths) < 2:
            return paths[0] if paths else None
        source, name = mention.source, _parts(mention.written)[-1]
        hints = {folded(mention.label), *words(source.stem), *map(folded, source.with_suffix("").parts)}

        def fit(path: Path) -> tuple[int, ...]:
            folders = self._folders(path.parent)
            return (
                (self.part(path) or "train") == (mention.part or "train"),
                len(os.path.commonpath([path, source])),
                sum(folder in hints or folded(source.stem).endswith(f"_{folder}") for folder in folders),
                folded(path.name) == name,
                folded(path.stem) == name,
                folded(path.stem) == name.rpartition(".")[0],
                path.stem in mention.written,
                votes[source, path.parent],
                is_generic(path.parent.name),
                -len(folders),
            )

        best = max(map(fit, paths))
        first, *rivals = (path for path in paths if fit(path) == best)
        for rival in rivals:
            if not filecmp.cmp(first, rival, shallow=False):
                raise UserError(
                    f"{mention.written!r} in {source} could be {first} or {rival}. "
                    "Write its whole path, or move one of them."
                )
        return first

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        index = defaultdict(list)
        for path in self.files:
            ending = (*self._folders(path.parent), _as_id(SUFFIXES.sub("", folded(path.name))))
            for start in range(len(ending)):
                index[ending[start:]].append(path)
        return dict(index)

    @cached_property
    def _splits(self) -> dict[Path, dict[str, str]]:
        """The splits among each folder's subfolders."""
        children = defaultdict(set)
        for folder in {path.parent for path in self.files}:
            for each in [folder, *folder.parents]:
                children[each.parent].add(each.name)
        return {parent: splits_of(names) for parent, names in children.items()}

    def _part_of_folder(self, folder: Path) -> str | None:
        if folder == self.root or not folder.is_relative_to(self.root):
            return None
        beside = self._splits.get(folder.parent, {})
        return self._part_of(folder.parent) or splits_of({folder.name, *beside}).get(folder.name)


def parts_by_name(files: Iterable[Path]) -> dict[Path, str | None]:
    """The split that each file's own name mentions, as `instances_val2017.json` does."""
    stems = {path: path.stem for path in files}
    together = splits_of(set(stems.values()))
    return {path: together.get(stem) or mentioned_split(stem) for path, stem in stems.items()}


def _parts(written: str) -> list[str]:
    return [name for name in re.split(r"[\\/]", folded(written).strip()) if name not in ("", ".")] or [""]


def _as_id(stem: str) -> str:
    return number[1] if (number := re.fullmatch(r"0*(\d+?)(\.0)?", stem)) else stem
