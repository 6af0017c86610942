"""Images that arrive as a `tf.data.Dataset` or a `keras.utils.PyDataset`, or from TFDS. Each is read once."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.console import progress, tracked
from keras_resnet.data.cache import ArrayStore, cache_budget
from keras_resnet.data.dataset import Dataset, Split, digest
from keras_resnet.data.decoding import opened, upright_size
from keras_resnet.data.parallel import each_image
from keras_resnet.data.readers.arrays import (
    as_label_array,
    check_pixel_range,
    check_pixel_shape,
    from_arrays,
    labelled,
    task_of_labels,
)
from keras_resnet.data.readers.paths import SPLIT_WORDS, splits_of
from keras_resnet.errors import UserError

MAX_BYTES_IN_MEMORY = 2**30
SIZED_IMAGES = 1000


def is_stream(data: object) -> bool:
    # Whoever made one has imported its library.
    keras = sys.modules.get("keras")
    return _is_tf_data(data) or bool(keras and isinstance(data, keras.utils.PyDataset))


def _is_tf_data(data: object) -> bool:
    tf = sys.modules.get("tensorflow")
    return bool(tf and isinstance(data, tf.data.Dataset))


def streams_in(data: Any) -> Mapping[str, Any] | None:
    """One data set, a (train, val) or (train, val, test) sequence, or a mapping by split. None for other DATA."""
    if is_stream(data):
        return {"train": data}
    if isinstance(data, list | tuple) and 0 < len(data) <= 3 and all(map(is_stream, data)):
        return dict(zip(("train", "val", "test"), data, strict=False))
    return data if isinstance(data, Mapping) and any(map(is_stream, data.values())) else None


def read_streams(given: Mapping[str, Any], task: str | None) -> Dataset:
    keys = [key for key in given if key != "class_names"]
    streams = {SPLIT_WORDS.get(str(key).lower(), ""): given[key] for key in keys}
    if "" in streams or len(streams) < len(keys) or not all(map(is_stream, streams.values())):
        wanted = "one data set each as train, val and test, and optionally class_names"
        raise UserError(f"Give {wanted}, not {list(given)}.")
    own = {tuple(each.class_names) for each in streams.values() if getattr(each, "class_names", None) is not None}
    if len(own) > 1:
        raise UserError("The data sets differ in their class_names, so their labels mean different classes.")
    names = given.get("class_names", own.pop() if own else None)
    if names is not None and "class_names" not in given:
        _check_not_splits(list(map(str, names)))
    stores, labels = {}, {}
    for part, stream in streams.items():
        stores[part], labels[part] = _read(stream, f"The {part} data set")
    task = task or task_of_labels(list(labels.values()), names is not None, "The data set")
    labels = {part: as_label_array(y, f"The {part} data set's labels", task) for part, y in labels.items()}
    shapes = [shape for store in stores.values() for _, shape in store.places]
    images = {part: _mapped(store) for part, store in stores.items()} if len(set(shapes)) == 1 else stores
    source = "tf.data.Dataset" if any(map(_is_tf_data, streams.values())) else "PyDataset"
    data = labelled(images, labels, None if names is None else np.asarray(names), source, np.array(shapes))
    splits = {part: _in_fixed_order(split) for part, split in data.splits.items()}
    return replace(data, splits=splits, photos=bool(data.sizes.max() > SMALL_IMAGE))


def _check_not_splits(names: list[str]) -> None:
    """`image_dataset_from_directory` takes a folder's train/ and test/ for two classes."""
    parts = splits_of(names)
    if len(parts) == len(names) > 1 and "train" in parts.values():
        raise UserError(
            f"The data set's classes are {names}, so it was made from a folder of splits. Give that folder's path, "
            "or a data set for each split. If these are the classes, give {'train': dataset, 'class_names': names}."
        )


def _read(stream: Any, name: str) -> tuple[ArrayStore, np.ndarray]:
    arrays, labels, low, high = ArrayStore(), [], np.inf, -np.inf
    budget = cache_budget(arrays.path.parent)
    count = _length(stream, name)
    with progress("Reading", count, "batch") as bar:
        for images, targets in _batches(stream, name):
            images = check_pixel_shape(images, name)
            if len(images) != len(targets):
                raise UserError(f"{name} has a batch of {len(images)} images with {len(targets)} labels.")
            low, high = np.minimum(low, images.min()), np.maximum(high, images.max())
            # One dark batch doesn't show that the pixels were scaled to 0..1. That is judged at the end.
            check_pixel_range(low, high if high > 1 or low < 0 else np.maximum(high, 255), name)
            for image in images:
                arrays.append(np.rint(image) if image.dtype.kind == "f" else image)
            if arrays.size > budget:
                raise UserError(
                    f"{name} has over {budget / 2**30:.1f} GiB of pixels, which is the cache's limit. "
                    "If it repeats, take that out. Otherwise give the folder or list of its files."
                )
            labels.append(targets)
            bar.update()
    if not labels:
        raise UserError(f"{name} is empty.")
    check_pixel_range(low, high, name)
    return arrays, np.concatenate(labels)


def _length(stream: Any, name: str) -> Any:
    """None where tf.data doesn't know it."""
    count = int(stream.cardinality()) if _is_tf_data(stream) else stream.num_batches
    # tf.data gives -1 for infinite and -2 for unknown.
    if count in (None, -1):
        raise UserError(f"{name} never ends. Take out its repeat(), or give it a length: it is read once.")
    return count if count >= 0 else None


def _batches(stream: Any, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for item in stream.as_numpy_iterator() if _is_tf_data(stream) else stream:
        if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
            item = item["image"], item["label"]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UserError(f"{name} must give (images, labels) pairs, without sample weights.")
        images, targets = map(np.asarray, item)
        single = targets.ndim == 0 or (images.ndim == 3 and images.shape[-1] in (1, 3))
        if targets.dtype.kind in "SO":
            targets = np.char.decode(targets.astype(bytes)) if isinstance(targets.flat[0], bytes) else targets
        yield (images[None], targets[None]) if single else (images, targets)


def _mapped(stored: ArrayStore) -> np.ndarray:
    """Images of one size take the fast paths of arrays."""
    pixels = np.memmap(stored.path, np.uint8, "r", shape=(len(stored), *stored.places[0][1]))
    pixels.folder = stored.folder  # type: ignore[attr-defined]
    return pixels


def _in_fixed_order(split: Split) -> Split:
    """A shuffled data set comes in another order each time, and a run must know it again to resume."""
    keys = [digest(ascii(pair).encode()) for pair in zip(split.digests, split.labels, strict=True)]
    return replace(split.take(np.argsort(keys)), names=split.names)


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

    def pairs(split: str) -> Iterator[tuple[Any, Any]]:
        rows = builder.as_dataset(split=split, decoders=decoders).as_numpy_iterator()
        for row in tracked(f"Reading {split}", rows, info.splits[split].num_examples):
            # Test splits whose labels are withheld have -1 in their place.
            if row[keys[1]] >= 0:
                yield row[keys[0]], row[keys[1]]

    if in_memory:
        arrays: dict[str, Any] = {"class_names": names}
        for part, split in reversed(used.items()):
            if found := list(pairs(split)):
                arrays[f"x_{part}"], arrays[f"y_{part}"] = zip(*found, strict=True)
        return replace(from_arrays(arrays, source), photos=photos)
    splits = {part: _encoded_split(part, pairs(split)) for part, split in reversed(used.items())}
    sizes, channels = [image.shape[:2]], image.shape[2]
    if None in image.shape:
        sample = max(splits.values(), key=len).sample(SIZED_IMAGES)
        measured = each_image(_size, map(sample.source, range(len(sample))))
        sizes, channels = [size for size in measured if isinstance(size, tuple)], 3
    return Dataset(source, names, splits, np.array(sizes), channels, photos=photos).with_splits()


class _EncodedImages(ArrayStore):
    """Image files in one temporary file, because TFRecords have no random access."""

    def __getitem__(self, index: int) -> Any:
        return super().__getitem__(index).tobytes()


def _size(content: Any) -> tuple[int, int]:
    with opened(content) as image:
        return upright_size(image)


def _encoded_split(part: str, rows: Any) -> Split:
    images, labels, digests = _EncodedImages(), [], []
    for content, label in rows:
        images.append(np.frombuffer(content, np.uint8))
        labels.append(label)
        digests.append(digest(content))
    return Split.whole(images, labels, (f"{part}[{index}]" for index in range(len(labels))), digests)
