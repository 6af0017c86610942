"""Data sets from tensorflow-datasets."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.console import tracked
from keras_resnet.data.cache import ArrayStore
from keras_resnet.data.dataset import Dataset, Split, digest
from keras_resnet.data.decoding import opened, upright_size
from keras_resnet.data.parallel import each_image
from keras_resnet.data.readers.arrays import from_arrays
from keras_resnet.data.readers.names import SPLIT_WORDS
from keras_resnet.errors import UserError

MAX_BYTES_IN_MEMORY = 2**30
SIZED_IMAGES = 1000


class EncodedImages:
    """Encoded images in one temporary file, because TFRecords have no random access."""

    def __init__(self) -> None:
        self.files = ArrayStore()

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
    # Of two splits for one purpose, such as `train` and `trainval`, the first in our list of words is used.
    used = {part: split for split, part in reversed(SPLIT_WORDS.items()) if split in info.splits}
    # The images' shape decides how they are trained. Their number decides only where they are kept.
    photos = None in image.shape or max(image.shape[:2]) > SMALL_IMAGE
    count = sum(info.splits[split].num_examples for split in used.values())
    in_memory = None not in image.shape and np.prod(image.shape) * count <= MAX_BYTES_IN_MEMORY
    decoders = None if in_memory else {keys[0]: tfds.decode.SkipDecoding()}
    # Test splits whose labels are withheld have -1 in their place.
    parts = {
        part: (
            (row[keys[0]], row[keys[1]])
            for row in tracked(
                f"Reading {split}",
                builder.as_dataset(split=split, decoders=decoders).as_numpy_iterator(),
                info.splits[split].num_examples,
            )
            if row[keys[1]] >= 0
        )
        for part, split in reversed(used.items())
    }
    if not in_memory:
        splits = {part: _encoded_split(part, rows) for part, rows in parts.items()}
        if None not in image.shape:
            return Dataset(
                source, names, splits, np.array([image.shape[:2]]), image.shape[2], photos=photos
            ).with_splits()
        sample = max(splits.values(), key=len).sample(SIZED_IMAGES)
        sizes = [size for size in each_image(_size, map(sample.source, range(len(sample)))) if isinstance(size, tuple)]
        return Dataset(source, names, splits, np.array(sizes), photos=True).with_splits()
    arrays: dict[str, Any] = {"class_names": names}
    for part, rows in parts.items():
        if pairs := list(rows):
            arrays[f"x_{part}"], arrays[f"y_{part}"] = zip(*pairs, strict=True)
    return replace(from_arrays(arrays, source), photos=photos)


def _size(content: Any) -> tuple[int, int]:
    with opened(content) as image:
        return upright_size(image)


def _encoded_split(part: str, rows: Any) -> Split:
    images, labels, digests = EncodedImages(), [], []
    for content, label in rows:
        images.files.append(np.frombuffer(content, np.uint8))
        labels.append(label)
        digests.append(digest(content))
    return Split.whole(images, labels, (f"{part}[{index}]" for index in range(len(labels))), digests)
