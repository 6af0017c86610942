"""Turn a DATA argument into a data set."""

import os
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from keras_resnet.config.data import DataOptions
from keras_resnet.console import progress, working
from keras_resnet.data.cache import TemporaryFolder
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers.arrays import digits, from_arrays, read_npz
from keras_resnet.data.readers.choice import read_file, read_folder
from keras_resnet.data.readers.paths import LIST_SUFFIXES
from keras_resnet.data.readers.reading import Hints
from keras_resnet.data.readers.streams import read_streams, read_tfds, streams_in
from keras_resnet.data.readers.yolo import YAML_SUFFIXES
from keras_resnet.errors import UserError

MAX_BYTES, MAX_FILES = 20 * 10**9, 1_000_000
# Images hardly shrink in a zip. An archive that grows this much, to this size, holds something else.
MAX_GROWTH, HARMLESS_BYTES = 100, 2 * 10**8
UTF8_FLAG = 0x800


class Prepared(Protocol):
    @property
    def originals(self) -> Dataset: ...


# The iterables are tf.data's and Keras's data sets.
DataLike = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any] | Prepared
LABELS = {
    "classify": "one class an image",
    "multilabel": "several labels an image, or none",
    "regress": "numbers",
    "detect": "boxes",
}
KINDS = (
    "a folder of images with classes or boxes, a .csv or .txt list, a COCO .json or YOLO .yaml file, a .zip or .npz "
    "file, tfds:NAME or digits"
)


def open_data(
    data: DataLike,
    options: DataOptions | None = None,
    classes: Sequence[str] = (),
    usual: DataOptions | None = None,
    task: str | None = None,
) -> Dataset:
    """Read DATA. A model's `classes` and `task`, and the `usual` options of its run, settle what is left open."""
    given = options.given(DataOptions) if options else {}
    if usual and (inherited := usual.given(DataOptions) | given) != given:
        # This data may have other columns than the run's.
        with suppress(UserError):
            return open_data(data, DataOptions.of(inherited), classes, task=task)
    options = DataOptions.of(given)
    if options.task and options.task not in LABELS:
        raise UserError(f"The task {options.task} can't be trained yet. The tasks are: {', '.join(LABELS)}.")
    dataset = _read(data, Hints(options, classes, task))
    wanted = options.task or ("detect" if options.boxes else dataset.task)
    # One class an image is also a case of several labels.
    if wanted != dataset.task and (wanted, dataset.task) != ("multilabel", "classify"):
        raise UserError(f"{dataset.source} has {LABELS[dataset.task]}, and the task {wanted} needs {LABELS[wanted]}.")
    return replace(dataset, options=options, task=wanted)


def _read(data: DataLike, hints: Hints) -> Dataset:
    # What `kr.dataset` gave, or one of its splits.
    if isinstance(originals := getattr(data, "originals", None), Dataset):
        return originals
    if streams := streams_in(data):
        return read_streams(streams, hints.task)
    if isinstance(data, Mapping | tuple):
        arrays = {"x_train": data[0], "y_train": data[1]} if isinstance(data, tuple) else data
        return from_arrays(arrays, "arrays", hints.task)
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"A {type(data).__name__} is not DATA. Give a path, (images, labels), a tf.data.Dataset or a PyDataset."
        )
    if data == "digits":
        return digits()
    if isinstance(data, str) and data.startswith("tfds:"):
        return read_tfds(data.removeprefix("tfds:"))
    path = Path(os.path.abspath(Path(data).expanduser()))  # noqa: PTH100  (a link keeps its name)
    if path.is_dir():
        return read_folder(path, hints)
    if not path.exists():
        raise UserError(f"There is no {data}. DATA is {KINDS}.")
    if path.suffix.lower() == ".npz":
        with working("Reading arrays"):
            return read_npz(path, hints.task)
    if path.suffix.lower() == ".zip":
        return _read_zip(path, hints)
    if path.suffix.lower() in {".json", *YAML_SUFFIXES, *LIST_SUFFIXES}:
        return read_file(path, hints)
    raise UserError(f"{data} is not data that can be read. DATA is {KINDS}.")


def _read_zip(path: Path, hints: Hints) -> Dataset:
    temporary = TemporaryFolder()
    folder = temporary.path / path.name
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, archive.infolist(), shutil.disk_usage(temporary.path).free)
            folder.mkdir()
            with progress("Unpacking", len(archive.infolist()), "file") as bar:
                for member in archive.infolist():
                    member.filename = _member_name(member)
                    # This drops `..` and roots from a name, makes no links, and stops at the stated size.
                    archive.extract(member, folder)
                    bar.update()
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(f"{path} can't be unpacked: {error}.") from None
    try:
        data = read_folder(folder, hints)
    except UserError as error:
        raise UserError(str(error).replace(str(folder), str(path))) from None
    for split in data.splits.values():
        split.store.folder = temporary  # type: ignore[attr-defined]
    return replace(data, source=str(path.resolve()))


def _member_name(member: zipfile.ZipInfo) -> str:
    """Some tools write backslashes, or UTF-8 without saying so."""
    name = member.filename
    with suppress(UnicodeError):
        name = name if member.flag_bits & UTF8_FLAG else name.encode("cp437").decode()
    return name.replace("\\", "/")


def _check_size(path: Path, members: list[zipfile.ZipInfo], free: int) -> None:
    size = sum(member.file_size for member in members)
    limit = min(MAX_BYTES, max(HARMLESS_BYTES, MAX_GROWTH * path.stat().st_size))
    if size > limit or len(members) > MAX_FILES:
        raise UserError(
            f"{path} unpacks to {len(members):,} files of {size / 1e9:.1f} GB. The limit is {MAX_FILES:,} files, "
            f"{MAX_BYTES // 10**9} GB and {MAX_GROWTH} times the archive's size. Unpack it, and give the folder."
        )
    if size > free:
        raise UserError(f"{path} needs {size / 1e9:.1f} GB to unpack. Set TMPDIR to a folder with that much room.")
