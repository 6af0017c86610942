"""The images that a run was trained and validated on, found again."""

from contextlib import suppress
from dataclasses import replace

from keras_resnet.data.class_names import relabelled
from keras_resnet.data.copies import TrainingImages
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.decoded import signed
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.errors import UserError
from keras_resnet.runs import HEAD_IMAGES_FILE, TRAINING_IMAGES_FILE, Run, is_run


def run_data(run: Run, data: DataLike | None = None) -> Dataset:
    """The run's data with its recorded split. Give `data` if it has moved, or came from arrays in memory."""
    return replace(relabelled(_recorded(run, data), run.class_names), task=run.record.task)


def training_images(run: Run, *, head: bool = True) -> TrainingImages:
    """What the run and its ancestors trained on. Without `head`, not the images that only its head was fitted on."""
    if head and (run.folder / HEAD_IMAGES_FILE).is_file():
        return training_images(run, head=False) | TrainingImages.read(run.folder / HEAD_IMAGES_FILE)
    if (run.folder / TRAINING_IMAGES_FILE).is_file():
        return TrainingImages.read(run.folder / TRAINING_IMAGES_FILE)
    # Format version 1 stored only names, so the images are read again where they still are.
    found = TrainingImages(names=frozenset(run.split["train"]))
    with suppress(UserError):
        train = signed(_recorded(run).splits["train"])
        found = TrainingImages(train.signatures, frozenset(train.groups), found.names - set(train.names))
    parent = run.record.settings.weights
    return found | training_images(Run.open(parent)) if parent and is_run(parent) else found


def _recorded(run: Run, data: DataLike | None = None) -> Dataset:
    record = run.record.data
    try:
        source = record.source if data is None else data
        dataset = open_data(source, None, run.class_names, record.options, run.record.task)
    except UserError as error:
        raise UserError(f"{error} Give the data of {run.folder} with --data.") from None
    dataset = dataset.with_recorded_split(run.split)
    for part in run.split.keys() - dataset.splits.keys():
        raise UserError(f"{dataset.source} has none of the {part} images of {run.folder}. Give those with --data.")
    return dataset
