"""Arrays of any shape in one file, read back by number."""

import io
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

MAX_CACHE_BYTES = 16 * 2**30


def cache_budget(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    return min(MAX_CACHE_BYTES, shutil.disk_usage(folder).free // 2)


class TemporaryFolder:
    """Removed with the last reference to it. A copy in a child process leaves it alone."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="keras-resnet-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class ArrayStore:
    """Plain reads and no memory map, so that the process stays small however large the file is."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        self.path, self.dtype = path, np.dtype(dtype)
        self.places: list[tuple[int, tuple[int, ...]]] = []
        self.size = 0

    def append(self, array: np.ndarray) -> None:
        with self.path.open("ab") as file:
            self.places.append((self.size, array.shape))
            self.size += file.write(np.ascontiguousarray(array, self.dtype).data)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> np.ndarray:
        offset, shape = self.places[index]
        array = np.empty(shape, self.dtype)
        # Unbuffered, which reads without Python's lock.
        with io.FileIO(self.path) as file:
            file.seek(offset)
            file.readinto(array.reshape(-1).data)
        return array
