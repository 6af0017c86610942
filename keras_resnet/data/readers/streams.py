"""Images that arrive as a `tf.data.Dataset` or a `keras.utils.PyDataset`. Each is read once, into a file."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE
from keras_resnet.console import progress
from keras_resnet.data.cache import ArrayStore, cache_budget
from keras_resnet.data.dataset import Dataset, Split, digest
from keras_resnet.data.readers.arrays import as_label_array, check_pixel_range, check_pixel_shape, labelled
from keras_resnet.data.readers.names import SPLIT_WORDS, splits_of
from keras_resnet.errors import UserError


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


def read_streams(given: Mapping[str, Any]) -> Dataset:
    streams = {SPLIT_WORDS.get(str(key).lower()): each for key, each in given.items() if key != "class_names"}
    if (
        None in streams
        or len(streams) < len(given.keys() - {"class_names"})
        or not all(map(is_stream, streams.values()))
    ):
        raise UserError(
            f"Give one data set each as train, val and test, and optionally class_names, not {list(given)}."
        )
    own = {tuple(each.class_names) for each in streams.values() if getattr(each, "class_names", None) is not None}
    if len(own) > 1:
        raise UserError("The data sets differ in their class_names, so their labels mean different classes.")
    names = given.get("class_names", own.pop() if own else None)
    if names is not None and "class_names" not in given:
        _check_not_splits(list(map(str, names)))
    stores, labels, shapes = {}, {}, []
    for part, stream in streams.items():
        stored, labels[str(part)] = _read(stream, f"The {part} data set")
        stores[str(part)] = stored
        shapes += [shape for _, shape in stored.places]
    data = labelled(
        {part: _mapped(stored) if len(set(shapes)) == 1 else stored for part, stored in stores.items()},
        labels,
        None if names is None else np.asarray(names),
        "tf.data.Dataset" if any(map(_is_tf_data, streams.values())) else "PyDataset",
        np.array(shapes),
    )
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
    return arrays, as_label_array(np.concatenate(labels), f"{name}'s labels")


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
