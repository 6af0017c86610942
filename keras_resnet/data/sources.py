"""Turn a DATA argument into a data set."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_resnet.data.arrays import digits, from_arrays, read_npz
from keras_resnet.data.csv_lists import read_csv
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.folders import read_folder
from keras_resnet.data.tfds import read_tfds
from keras_resnet.errors import UserError

DataLike = str | os.PathLike[str] | Mapping[str, Any] | tuple[Any, Any]
KINDS = "a folder of class folders, a .csv list, an .npz file, tfds:NAME or digits"


def open_data(data: DataLike) -> Dataset:
    if isinstance(data, Mapping):
        return from_arrays(data)
    if isinstance(data, tuple):
        return from_arrays({"x_train": data[0], "y_train": data[1]})
    if data == "digits":
        return digits()
    if isinstance(data, str) and data.startswith("tfds:"):
        return read_tfds(data.removeprefix("tfds:"))
    path = Path(data).expanduser()
    if path.is_dir():
        return read_folder(path)
    if not path.exists():
        raise UserError(f"There is no {path}. DATA is {KINDS}.")
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_csv(path)
    raise UserError(f"{path} is not data that can be read. DATA is {KINDS}.")
