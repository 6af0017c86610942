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
from keras_resnet.data.readers.boxes.yolo_yaml import YAML_SUFFIXES
from keras_resnet.data.readers.choice import read_file, read_folder
from keras_resnet.data.readers.streams import read_streams, streams_in
from keras_resnet.data.readers.tfds import read_tfds
from keras_resnet.data.readers.walking import LIST_SUFFIXES
from keras_resnet.errors import UserError


class Prepared(Protocol):
    @property
    def originals(self) -> Dataset: ...


# The iterables are tf.data's and Keras's data sets.
DataLike = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any] | Prepared
LABELS = {"classify": "one class an image", "multilabel": "several labels an image, or none", "detect": "boxes"}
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
    if options.task in ("regress", "segment"):
        raise UserError(f"The task {options.task} can't be trained yet. The tasks are classify, multilabel and detect.")
    dataset = _read(data, options, classes, task)
    wanted = options.task or ("detect" if options.boxes else dataset.task)
    # One class an image is also a case of several labels.
    if wanted != dataset.task and (wanted, dataset.task) != ("multilabel", "classify"):
        raise UserError(f"{dataset.source} has {LABELS[dataset.task]}, and the task {wanted} needs {LABELS[wanted]}.")
    return replace(dataset, options=options, task=wanted)


def _read(data: DataLike, options: DataOptions, classes: Sequence[str], task: str | None) -> Dataset:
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
        return read_folder(path, options, classes, task)
    if not path.exists():
        raise UserError(f"There is no {data}. DATA is {KINDS}.")
    if path.suffix.lower() == ".npz":
        with working("Reading arrays"):
            return read_npz(path)
    if path.suffix.lower() == ".zip":
        return read_zip(path, options, classes, task)
    if path.suffix.lower() in {".json", *YAML_SUFFIXES, *LIST_SUFFIXES}:
        return read_file(path, options, classes, task)
    raise UserError(f"{data} is not data that can be read. DATA is {KINDS}.")
