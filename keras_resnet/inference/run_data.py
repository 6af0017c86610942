"""The images that a run was trained and validated on, found again."""

import json

import numpy as np

from keras_resnet.data.class_names import relabelled
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.errors import UserError
from keras_resnet.runs import SPLIT_FILE, Run


def run_data(run: Run, data: DataLike | None = None) -> Dataset:
    """The run's data with its recorded split. Give `data` if it has moved, or came from arrays in memory."""
    try:
        dataset = open_data(run.record.data.source if data is None else data)
    except UserError as error:
        raise UserError(f"{error} Give the data of {run.folder} with --data.") from None
    dataset, recorded = relabelled(dataset, run.class_names), {}
    for part, names in json.loads((run.folder / SPLIT_FILE).read_bytes()).items():
        wanted = set(names)
        # Validation images are the data's own, or were held out from its training images.
        pools = (dataset.splits[each] for each in (part, "train") if each in dataset.splits)
        found = (pool.take(np.array([name in wanted for name in pool.names])) for pool in pools)
        if (split := next(filter(len, found), None)) is None:
            raise UserError(f"{dataset.source} has none of the {part} images of {run.folder}. Give those with --data.")
        recorded[part] = split
    return dataset.with_splits(**recorded)
