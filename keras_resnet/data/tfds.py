"""Data sets from tensorflow-datasets."""

import sys
import tempfile
import weakref
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.data.arrays import from_arrays
from keras_resnet.data.dataset import SPLIT_NAMES, Dataset, Split, are_glyphs, digest
from keras_resnet.data.store import ArrayStore
from keras_resnet.errors import UserError

MAX_BYTES_IN_MEMORY = 2**30


class EncodedImages:
    """Encoded images in one temporary file, because TFRecords have no random access."""

    def __init__(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="keras-resnet-")
        weakref.finalize(self, folder.cleanup)
        self.files = ArrayStore(Path(folder.name) / "images", np.uint8)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> bytes:
        return self.files[index].tobytes()


def read_tfds(name: str) -> Dataset:
    if not (find_spec("tensorflow") and find_spec("tensorflow_datasets")):
        raise UserError("tfds: data needs tensorflow and tensorflow-datasets. Install them, or use an .npz file.")
    import tensorflow_datasets as tfds

    source = f"tfds:{name}"
    try:
        builder = tfds.builder(name)
        with redirect_stdout(sys.stderr):
            builder.download_and_prepare()
    except Exception as error:  # TFDS passes on whatever its builders and their downloads raise
        raise UserError(f"{source} can't be loaded: {str(error).strip().splitlines()[0]}") from None
    info = builder.info
    keys = info.supervised_keys or ("image", "label")
    image, label = (info.features[key] if isinstance(key, str) and key in info.features else None for key in keys[:2])
    if not (isinstance(image, tfds.features.Image) and isinstance(label, tfds.features.ClassLabel)):
        raise UserError(f"{source} is not a data set of images with one class each.")

    names = tuple(label.names)
    flip = not (are_glyphs(names) or builder.name in ("emnist", "kmnist"))
    in_memory = None not in image.shape and np.prod(image.shape) * info.splits.total_num_examples <= MAX_BYTES_IN_MEMORY
    decoders = None if in_memory else {keys[0]: tfds.decode.SkipDecoding()}
    # Test splits whose labels are withheld have -1 in their place.
    parts = {
        SPLIT_NAMES[split]: (
            (row[keys[0]], row[keys[1]])
            for row in builder.as_dataset(split=split, decoders=decoders).as_numpy_iterator()
            if row[keys[1]] >= 0
        )
        for split in info.splits
        if split in SPLIT_NAMES
    }
    if not in_memory:
        splits = {part: _encoded_split(part, rows) for part, rows in parts.items()}
        return Dataset(source, names, splits, photos=True, flip=flip).with_splits()
    arrays: dict[str, Any] = {"class_names": names}
    for part, rows in parts.items():
        if pairs := list(rows):
            arrays[f"x_{part}"], arrays[f"y_{part}"] = zip(*pairs, strict=True)
    return replace(from_arrays(arrays, source), flip=flip)


def _encoded_split(part: str, rows: Any) -> Split:
    images, labels, digests = EncodedImages(), [], []
    for content, label in rows:
        images.files.append(np.frombuffer(content, np.uint8))
        labels.append(label)
        digests.append(digest(content))
    return Split.whole(images, labels, (f"{part}[{index}]" for index in range(len(labels))), digests)
