"""A zip file of images."""

import shutil
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from keras_resnet.config.data import DataOptions
from keras_resnet.console import progress
from keras_resnet.data.cache import TemporaryFolder
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers.choice import read_folder
from keras_resnet.errors import UserError

MAX_BYTES, MAX_FILES = 20 * 10**9, 1_000_000
# Images hardly shrink in a zip. An archive that grows this much, to this size, holds something else.
MAX_GROWTH, HARMLESS_BYTES = 100, 2 * 10**8
UTF8_FLAG = 0x800


def read_zip(path: Path, options: DataOptions, classes: Sequence[str] = (), task: str | None = None) -> Dataset:
    temporary = TemporaryFolder()
    folder = temporary.path / path.name
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, archive.infolist(), shutil.disk_usage(temporary.path).free)
            folder.mkdir()
            with progress("Unpacking", len(archive.infolist()), "file") as bar:
                for member in archive.infolist():
                    member.filename = _name(member)
                    # This drops `..` and roots from a name, makes no links, and stops at the stated size.
                    archive.extract(member, folder)
                    bar.update()
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(f"{path} can't be unpacked: {error}.") from None
    try:
        data = read_folder(folder, options, classes, task)
    except UserError as error:
        raise UserError(str(error).replace(str(folder), str(path))) from None
    for split in data.splits.values():
        split.store.folder = temporary  # type: ignore[attr-defined]
    return replace(data, source=str(path.resolve()))


def _name(member: zipfile.ZipInfo) -> str:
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
