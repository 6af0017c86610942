"""Turn a DATA argument into a data set."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from keras_resnet.config.data import DataOptions
from keras_resnet.console import working
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.readers.archives import read_zip
from keras_resnet.data.readers.arrays import digits, from_arrays, read_npz
from keras_resnet.data.readers.boxes.files import BOX_SUFFIXES, read_box_file
from keras_resnet.data.readers.folders import read_folder
from keras_resnet.data.readers.lists import read_list
from keras_resnet.data.readers.streams import read_streams, streams_in
from keras_resnet.data.readers.tfds import read_tfds
from keras_resnet.data.readers.walking import LIST_SUFFIXES
from keras_resnet.errors import UserError


class Prepared(Protocol):
    @property
    def originals(self) -> Dataset: ...


# The iterables are tf.data's and Keras's data sets.
DataLike = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any] | Prepared
KINDS = (
    "a folder of images, with classes or with VOC, COCO or YOLO boxes, a .csv or .txt list, a COCO .json or YOLO "
    ".yaml file, a .zip or .npz file, tfds:NAME or digits"
)


def open_data(
    data: DataLike, options: DataOptions | None = None, classes: Sequence[str] = (), usual: DataOptions | None = None
) -> Dataset:
    """Read DATA. For a trained model, `classes` and the `usual` options of its run settle what `options` leave open."""
    given = options.given(DataOptions) if options else {}
    if usual and (inherited := usual.given(DataOptions) | given) != given:
        # This data may have other columns than the run's.
        with suppress(UserError):
            return open_data(data, DataOptions.of(inherited), classes)
    options = DataOptions.of(given)
    dataset = _read(data, options, classes)
    if options.boxes and dataset.task != "detect":
        raise UserError(f"{dataset.source} has no boxes. They are read from Pascal VOC, COCO and YOLO files.")
    return replace(dataset, options=options)


def _read(data: DataLike, options: DataOptions, classes: Sequence[str]) -> Dataset:
    # What `kr.dataset` gave, or one of its splits.
    if isinstance(originals := getattr(data, "originals", None), Dataset):
        return originals
    if streams := streams_in(data):
        return read_streams(streams)
    if isinstance(data, Mapping):
        return from_arrays(data)
    if isinstance(data, tuple):
        return from_arrays({"x_train": data[0], "y_train": data[1]})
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
        return read_folder(path, options, classes)
    if not path.exists():
        raise UserError(f"There is no {data}. DATA is {KINDS}.")
    if path.suffix.lower() == ".npz":
        with working("Reading arrays"):
            return read_npz(path)
    if path.suffix.lower() == ".zip":
        return read_zip(path, options, classes)
    if path.suffix.lower() in BOX_SUFFIXES:
        return read_box_file(path, options)
    if path.suffix.lower() in LIST_SUFFIXES:
        return read_list(path, options)
    raise UserError(f"{data} is not data that can be read. DATA is {KINDS}.")
