"""Pixels kept on disk. Each photo is decoded and resized once, and a stream of images is read once."""

import io
import shutil
import tempfile
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.console import progress, tracked
from keras_resnet.data.copies import SIGNATURE, array_signatures, read_with_signature
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.parallel import each_image
from keras_resnet.data.views import resample, whole_view
from keras_resnet.errors import UnreadableImage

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
    """uint8 arrays of any shape in one file. With plain reads and no memory map, the process stays small."""

    def __init__(self, path: Path | None = None) -> None:
        """Without a path, the file lives as long as this does."""
        if path is None:
            self.folder = TemporaryFolder()
            path = self.folder.path / "pixels"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        self.path = path
        self.places: list[tuple[int, tuple[int, ...]]] = []
        self.size = 0

    def append(self, array: np.ndarray) -> None:
        with self.path.open("ab") as file:
            self.places.append((self.size, array.shape))
            self.size += file.write(np.ascontiguousarray(array, np.uint8).data)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> np.ndarray:
        offset, shape = self.places[index]
        array = np.empty(shape, np.uint8)
        # Unbuffered, which reads without Python's lock.
        with io.FileIO(self.path) as file:
            file.seek(offset)
            file.readinto(array.reshape(-1).data)
        return array


@dataclass(frozen=True)
class CachedViews:
    """Resized photos: from the cache as far as its budget went, from the files beyond that."""

    originals: Split
    preprocessing: Preprocessing
    shorter_side: int | None
    cache: ArrayStore

    def __len__(self) -> int:
        return len(self.originals)

    def __getitem__(self, index: int) -> np.ndarray:
        if index < len(self.cache):
            return self.cache[index]
        return self._render(self.originals.image(index))

    def render_with_signature(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pixels, signature = read_with_signature(self.originals.source(index))
        return self._render(pixels), signature

    def _render(self, pixels: np.ndarray) -> np.ndarray:
        if self.originals.target_type.has_places:
            # Places are fractions of their picture, which therefore gets no bars yet.
            return resample(pixels, *self.preprocessing.resized(*pixels.shape[:2]), self.preprocessing)
        return whole_view(pixels, self.preprocessing, self.shorter_side)


def decode_once(data: Dataset, preprocessing: Preprocessing, folder: Path, shorter_side: int | None = None) -> Dataset:
    """Fill the cache, take each image's signature, and leave out the files that turn out to be cut or damaged."""
    data = replace(data, preprocessing=preprocessing)
    if all(isinstance(split.store, np.ndarray) for split in data.splits.values()):
        return data.with_splits(**{part: with_signatures(split) for part, split in data.splits.items()})
    budget = cache_budget(folder)
    splits, left_out, unreadable = {}, dict(data.left_out), dict(data.unreadable)
    with progress("Decoding", sum(map(len, data.splits.values()))) as bar:
        for part, split in data.splits.items():
            cache = ArrayStore(folder / f"{part}.pixels")
            views = CachedViews(split, preprocessing, shorter_side if part == "train" else None, cache)
            usable, signatures = np.ones(len(split), bool), np.zeros(len(split), SIGNATURE)
            for index, result in enumerate(each_image(views.render_with_signature, range(len(split)))):
                if isinstance(result, UnreadableImage):
                    name, view = split.names[index], np.empty(0, np.uint8)
                    usable[index], left_out[name] = False, str(result)
                    unreadable |= dict.fromkeys(split.labels[index].present, name)
                else:
                    view, signatures[index] = result
                if cache.size < budget:
                    cache.append(view)
                bar.update()
            budget -= cache.size
            cached = replace(split, store=views, rows=np.arange(len(split)), store_signatures=signatures)
            splits[part] = cached.take(usable)
    return replace(data, has_16_bit=False, left_out=left_out, unreadable=unreadable).with_splits(**splits)


def with_signatures(split: Split) -> Split:
    """The rows that can be decoded, with their signatures."""
    if isinstance(split.store, np.ndarray):
        return replace(split, store_signatures=array_signatures(split.store))
    usable, signatures = np.zeros(len(split), bool), np.zeros(len(split.store), SIGNATURE)
    results = each_image(lambda index: read_with_signature(split.source(index))[1], range(len(split)))
    for index, found in enumerate(tracked("Taking thumbnails", results, len(split))):
        if not isinstance(found, UnreadableImage):
            usable[index], signatures[split.rows[index]] = True, found
    return replace(split, store_signatures=signatures).take(usable)
