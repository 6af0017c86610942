"""The images that a model was fitted on: found again for a run, and recognised among those that are to be scored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import special

from keras_resnet.config.sketch import Sketch
from keras_resnet.data.cache import with_signatures
from keras_resnet.data.copies import TrainingImages, has_copy_in
from keras_resnet.data.dataset import Dataset, Split, relabelled
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.errors import UserError
from keras_resnet.runs import HEAD_IMAGES_FILE, TRAINING_IMAGES_FILE, Run, is_run

# How often other data may be taken for a model's training data.
FALSE_ALARM = 1e-4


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
        train = with_signatures(_recorded(run).splits["train"])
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
    dataset = dataset.with_recorded_split(run.split, record.left_out)
    for part in run.split.keys() - dataset.splits.keys():
        raise UserError(f"{dataset.source} has none of the {part} images of {run.folder}. Give those with --data.")
    return dataset


def is_data_of(run: Run, dataset: Dataset) -> bool:
    """Whether these are the very images and labels that the run had, wherever they lie."""
    record = run.record.data
    return dataset.with_recorded_split(run.split, record.left_out).record().fingerprint == record.fingerprint


def without_related_tests(dataset: Dataset, run: Run) -> Dataset:
    """The run's own data loses the test images that the run left out for being related to its training images."""
    record, test = run.record.data, dataset.splits.get("test")
    kept = dataset.with_recorded_split({}, record.left_out).splits.get("test")
    if not test or not (related := sorted(set(test.names) - set(kept.names if kept else ()))):
        return dataset
    # Arrays in memory all have the same source and names, so only their content can tell.
    if not ((dataset.source == record.source and Path(record.source).exists()) or is_data_of(run, dataset)):
        return dataset
    left_out = dataset.left_out | {name: record.left_out[name] for name in related}
    return replace(dataset, left_out=left_out).with_splits(test=kept or test.sample(0))


def fitted_among(split: Split, run: Run | None, sketches: Sequence[Sketch]) -> np.ndarray | None:
    """A mask of the images that a model or its ancestors were fitted on. None where that can't be known.

    A run knows each image and its copies, by their signatures. Any other model has only sketches, and so has a run
    of the model that it started from.
    """
    if run and not (known := training_images(run)).names:
        exact = has_copy_in(split.signatures, known.signatures)
        rest = _sketched(sketches, split.digests[~exact])
        exact[~exact] = False if rest is None else rest
        return exact
    return _sketched(sketches, split.digests)


def _sketched(sketches: Sequence[Sketch], digests: np.ndarray) -> np.ndarray | None:
    distinct, positions = np.unique(digests, return_inverse=True)
    found = []
    for sketch in sketches if len(distinct) else ():
        matches, chances = np.array(sketch.matches(distinct)).T
        # The binomial tail, from this many matches on.
        if special.bdtrc(int(matches.sum()) - 1, len(matches), chances.mean()) < FALSE_ALARM:
            found.append(matches.astype(bool)[positions])
    return np.any(found, axis=0) if found else None
