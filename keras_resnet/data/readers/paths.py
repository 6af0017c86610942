"""Find the files under a folder, what their names say, and the file that a list or an annotation means."""

import filecmp
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from keras_resnet.data.dataset import as_text
from keras_resnet.data.decoding import opened
from keras_resnet.errors import UnreadableImage, UserError

SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}
# A run, search, study or export among the photos has figures of its own.
OUR_FILES = {"run.json", "search.json", "study.json", "pruning.json", "saved_model.pb"}
LIST_SUFFIXES = {".csv", ".tsv", ".txt"}
# With formats that can't be read, so that a class of such files is missed aloud.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"),
    *(".jxl", ".jp2", ".ppm", ".pgm", ".svg", ".psd", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"),
}
SUFFIXES = re.compile(f"(?<=.)({'|'.join(map(re.escape, [*IMAGE_SUFFIXES, '.xml', '.json', '.txt']))})+$")

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
IMAGES = {"image", "images", "img", "imgs", "jpegimages"}
# Words that say what a folder or list holds, and nothing of a class.
GENERIC = IMAGES | {"photos", "pictures", "jpg", "data", "dataset", "set", "split", "list", "labels", "annotations"}
# With a number, these name images that belong on one side of a split, or only a batch of images.
SOURCES = {"patient", "subject", "participant", "person", "case", "video", "clip"}
BATCHES = {"day", "batch", "part", "fold", "session"}


def visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in SYSTEM_FILES)


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In sorted order. A link to a folder that leads back to here is not followed."""
    real = folder.resolve()
    if above and (any(each.is_relative_to(real) for each in above) or OUR_FILES & set(os.listdir(folder))):  # noqa: PTH208
        return
    for path in visible(folder):
        yield from files_under(path, (*above, real)) if path.is_dir() else [path]


def name_under(root: Path, path: Path) -> str:
    return as_text(path.as_posix().removeprefix(f"{root.as_posix().rstrip('/')}/"))


def is_file_name(text: str) -> bool:
    """Whether it ends as an image file's name does."""
    return Path(text).suffix.lower() in IMAGE_SUFFIXES


def is_image(path: Path) -> bool:
    """Whether a file is meant as an image, by its name or else by its content."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with opened(path):
            return True
    except UnreadableImage:
        return False


def start_of(path: Path, size: int = 4096) -> bytes:
    """Enough to tell what a file is, with the zeros of UTF-16 taken out."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size).replace(b"\0", b"")
    return b""


def repeated_folders(images: Sequence[Path], root: Path) -> list[Path]:
    """Folders that repeat the names and bytes of others in the same split, as an archive unpacked twice does."""
    folders, alike, repeated = defaultdict(list), defaultdict(list), defaultdict(set)
    for path in images:
        folders[path.parent].append(path)
    for folder in sorted(folders, key=lambda folder: (len(folder.parts), folder)):
        splits = frozenset(filter(None, map(mentioned_split, folder.relative_to(root).parts)))
        alike[folder.name.casefold(), splits, *(path.name for path in folders[folder])].append(folder)
    for first, *others in alike.values():
        for other in others:
            pairs = zip(folders[first], folders[other], strict=True)
            if all(a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False) for a, b in pairs):
                # The copy begins where its path parts from the original's.
                chains = zip([first, *first.parents], [other, *other.parents], strict=False)
                repeated[next(own for original, own in chains if original.name != own.name)].add(other)
    return [
        top
        for top, copies in sorted(repeated.items())
        if copies == {folder for folder in folders if folder.is_relative_to(top)}
        # One folder alone may be the same photos under another class, which is reported as a conflict.
        and (len(copies) > 1 or len(folders.get(top, ())) > 1)
    ]


# What a name says about images: its split, or that it is no class. No name is evidence that it is one.


def folded(name: str) -> str:
    """The same for names that differ in case, in the coding of accents, or in their kind of space."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKC", as_text(name)).casefold()


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def split_of(name: str, siblings: Sequence[str] = ()) -> str | None:
    """The split that a name means: `Train`, `training_set`, `val2017`, or `seg_test` beside `seg_train`."""
    part, rest = _split_and_rest(name)
    twins = (_split_and_rest(other) for other in siblings if part)
    return part if not rest or any(kind not in (None, part) and own == rest for kind, own in twins) else None


def splits_of(names: Collection[str]) -> dict[str, str]:
    """The splits among names that stand together. Beside a validation split, `eval` is the test split."""
    mentioning = list(filter(mentioned_split, names))
    found = {name: part for name in mentioning if (part := split_of(name, mentioning))}
    evals = {name for name in found if is_evaluation(name)}
    others = {part for name, part in found.items() if name not in evals}
    return found | dict.fromkeys(evals, "test") if "val" in others and "test" not in others else found


def is_evaluation(name: str) -> bool:
    return any(word.startswith("eval") for word in words(name))


def mentioned_split(name: str) -> str | None:
    return _split_and_rest(name)[0]


def _split_and_rest(name: str) -> tuple[str | None, list[str]]:
    found = [re.sub(r"(?<=...)(set|data|list|images)$", "", word) for word in words(name) if word not in GENERIC]
    parts = {SPLIT_WORDS[word] for word in found if word in SPLIT_WORDS}
    return parts.pop() if len(parts) == 1 else None, [word for word in found if word not in SPLIT_WORDS]


def is_generic(name: str) -> bool:
    return bool(found := set(words(name))) and found <= GENERIC


def is_batch(name: str, kinds: set[str] = BATCHES | SOURCES) -> bool:
    """Whether a folder is one of a numbered series, as `day2`, `patient_07` and `skin_images_part_1` are."""
    *rest, last = words(name) or [""]
    return last in kinds and any(map(str.isdigit, name)) and (not rest or not GENERIC.isdisjoint(rest))


def is_serial(name: str) -> bool:
    """Whether a name is a record's number, as `OAS1_0001` and `v_Archery_g01_c01` are, and `Boeing 737-300` is not."""
    numbers = re.findall(r"\d+", name)
    counted = any(re.fullmatch(r"0\d+|(?!(19|20)\d\d$)\d{4,}", number) for number in numbers)
    # A class may have its own number before its name, as `001.Boeing_737` has.
    return len(numbers) > 1 and counted and bool(words(name)) and not re.match(r"\d+[\W_]+[^\W\d_]{3}|n\d{8}", name)


def parts_by_name(files: Iterable[Path]) -> dict[Path, str | None]:
    """The split that each file's own name mentions, as `instances_val2017.json` does."""
    stems = {path: path.stem for path in files}
    together = splits_of(set(stems.values()))
    return {path: together.get(stem) or mentioned_split(stem) for path, stem in stems.items()}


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


def _parts(written: str) -> list[str]:
    return [name for name in re.split(r"[\\/]", folded(written).strip()) if name not in ("", ".")] or [""]


def _as_id(stem: str) -> str:
    return number[1] if (number := re.fullmatch(r"0*(\d+?)(\.0)?", stem)) else stem
