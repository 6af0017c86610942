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
        pool, wanted = dataset.splits.get(part) or dataset.splits.get("train"), set(names)
        present = np.array([name in wanted for name in pool.names] if pool else [])
        if pool is None or not present.any():
            raise UserError(f"{dataset.source} has none of the {part} images of {run.folder}. Give those with --data.")
        recorded[part] = pool.take(present)
    return dataset.with_splits(**recorded)
