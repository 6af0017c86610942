"""Find the file that a cell of a list means."""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from keras_resnet.data.class_names import as_text, match_name
from keras_resnet.data.readers.names import MASK, mentioned_split, words
from keras_resnet.data.readers.walking import IMAGE_SUFFIXES
from keras_resnet.errors import UserError

DERIVED = MASK | {"thumbnails", "thumbs"}
MAX_NAME = 255


class Locator:
    """A cell is a path from the list's folder, in any system's spelling, or a name or id among the images nearby."""

    def __init__(self, root: Path, nearby: Callable[[], Iterable[Path]]) -> None:
        self.root, self._nearby = root, nearby
        self._names_in = cache(lambda folder: [p.name for p in folder.iterdir()] if folder.is_dir() else [])

    def count(self, cells: Iterable[str]) -> int:
        """How many different images the cells name."""
        distinct = set(filter(None, cells))
        return sum(bool(self._by_path(cell)) for cell in distinct) or sum(bool(self._by_name(c)) for c in distinct)

    def candidates(self, cell: str) -> list[Path]:
        """Every file that a cell may mean."""
        return [path] if (path := self._by_path(cell)) else self._by_name(cell) if cell else []

    def locate(self, cells: Sequence[str], parts: Sequence[str | None], labels: Sequence[str]) -> list[Path]:
        """Each cell's file. One that is missing gets the path where it should be."""
        direct = [self._by_path(cell) for cell in cells]
        if 2 * sum(map(bool, direct)) > len(cells):
            return [path or self.root / cell for path, cell in zip(direct, cells, strict=True)]
        candidates = [[path] if path else self._by_name(cell) for path, cell in zip(direct, cells, strict=True)]
        votes = Counter(path.parent for paths in candidates for path in paths)
        rows = zip(cells, candidates, parts, labels, strict=True)
        return [self._choose(*row, votes) for row in rows]

    def _choose(self, cell: str, paths: list[Path], part: str | None, label: str, votes: Counter[Path]) -> Path:
        """Ids often start again in each split or class, and masks share their photo's name."""

        def fit(path: Path) -> tuple[bool, bool, bool, int]:
            folders = [name for name in path.parent.parts if name not in self.root.parent.parts]
            own = next(filter(None, map(mentioned_split, folders[::-1])), None)
            derived = any(DERIVED & set(words(name)) for name in folders)
            return not derived, own == (part or "train"), path.parent.name == label, votes[path.parent]

        ranked = sorted(paths, key=fit, reverse=True) if len(paths) > 1 else paths
        for rival in takewhile(lambda path: fit(path) == fit(ranked[0]), ranked[1:]):
            if not filecmp.cmp(ranked[0], rival, shallow=False):
                raise UserError(f"{cell!r} could be {ranked[0]} or {rival}. Write each image's whole path in the list.")
        return ranked[0] if ranked else self.root / cell

    def _by_path(self, cell: str) -> Path | None:
        written = PureWindowsPath(cell)
        if "\0" in cell or any(len(name.encode()) > MAX_NAME for name in written.parts):
            return None
        if (self.root / cell).is_file():
            return self.root / cell
        # A path from another machine, or from a folder above: the longest ending that exists here.
        starts = range(1, len(written.parts)) if written.anchor else range(1)
        if len(written.parts) > 2 and not written.anchor and not (self.root / written.parts[0]).exists():
            starts = range(len(written.parts) - 1)
        for start in starts:
            path = self.root
            for name in written.parts[start:]:
                path /= name if (path / name).exists() else self._spelling(path).get(_plain(name), name)
            if path.is_file():
                return path
        return None

    @cached_property
    def _spelling(self) -> Callable[[Path], dict[str, str]]:
        def of(folder: Path) -> dict[str, str]:
            names = self._names_in(folder)
            counts = Counter(map(_plain, names))
            return {_plain(name): name for name in names if counts[_plain(name)] == 1}

        return cache(of)

    def _by_name(self, cell: str) -> list[Path]:
        written = PureWindowsPath(cell)
        has_suffix = written.suffix.lower() in IMAGE_SUFFIXES
        stem = written.stem if has_suffix else written.name
        found = self._index.get(_id(stem), [])
        folders = [name for name in written.parts[-2:-1] if name != written.anchor]
        found = [path for path in found if not folders or match_name(folders[0], [path.parent.name])]
        exact = [path for path in found if _plain(path.name if has_suffix else path.stem) == _plain(written.name)]
        return exact or found

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self._nearby():
            index[_id(path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name)].append(path)
        return index


def _plain(name: str) -> str:
    return as_text(name).casefold()


def _id(stem: str) -> str:
    # A spreadsheet drops a number's leading zeros, and pandas may add ".0".
    number = re.fullmatch(r"0*(\d+?)(\.0)?", stem)
    return number[1] if number else _plain(stem)
