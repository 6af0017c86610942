"""Find the images of a run that are probably mislabelled."""

import csv
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE, NetworkOptions
from keras_resnet.config.model import transfer_head
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.settings import DEPTH, PHOTO_NETWORK
from keras_resnet.console import note
from keras_resnet.data.cache import with_signatures
from keras_resnet.data.copies import TrainingImages
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.sources import DataLike
from keras_resnet.data.splitting import related_images, with_groups
from keras_resnet.data.views import centre_view
from keras_resnet.errors import UserError
from keras_resnet.inference.fitted import run_data, training_images
from keras_resnet.models.pretrained.sources import imagenet_name, open_weights
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.reports.drawing import Picture
from keras_resnet.reports.page import write_review_page
from keras_resnet.runs import REVIEW_FILE, Run, is_run
from keras_resnet.runtime.hardware import find_gpus
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.tasks import ImageLevel, require, task_of
from keras_resnet.tasks.image_level import Suspect
from keras_resnet.training.head import MAX_IMAGES, Probe
from keras_resnet.training.history import HISTORY_FILE

SHOWN = 200
# ImageNet's networks halve an image five times, so small images are enlarged by this much for them.
ENLARGEMENT = 3


@own_random_state()
def review(
    run: str | os.PathLike[str], data: DataLike | None = None, *, weights: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """List a run's training and validation images that are probably mislabelled, worst first, under "suspects".

    Give `data` if it has moved, or came from arrays in memory. `weights` names the network whose features judge the
    labels. No image is moved or changed. The suspects' pictures go to review.html in the run's folder.
    """
    folder = Path(run).expanduser()
    if not is_run(folder):
        raise UserError(f"{folder} is not a run or a search. Give the folder that train or tune wrote.")
    opened = Run.open(folder)
    task = require(task_of(opened.record.model), ImageLevel, "review")
    dataset = run_data(opened, data)
    train = with_signatures(dataset.splits["train"])
    images = with_signatures(dataset.splits["val"]).followed_by(train) if "val" in dataset.splits else train
    if len(images) < 2:
        raise UserError(f"{dataset.source} has under two readable images of {folder}. Give those with --data.")
    if missing := sum(map(len, opened.split.values())) - len(images):
        note(f"{missing} of the run's images have moved or can't be read, and are not reviewed.")

    dataset = with_groups(replace(dataset, splits={"train": images}))
    images = dataset.splits["train"]
    judge = _for_images_of(opened, open_weights(weights)) if weights else _unbiased_weights(opened, images)
    if memorised := has_memorised(judge.source, images):
        note("This network was trained on these labels and may have memorised the wrong ones, so some will be missed.")
    logits, targets = _out_of_fold(judge, task, dataset), task.targets(images.labels)
    suspects = task.suspects(logits, targets)
    result = {
        "suspects": [_described(suspect, images) for suspect in suspects],
        "count": len(images),
        "data": dataset.source,
        "features": judge.source,
        "features_trained_on_labels": memorised,
    }
    page = opened.folder / REVIEW_FILE
    try:
        write_review_page(page, with_pictures(suspects[:SHOWN], images, opened.record.preprocessing), result)
    except OSError as error:
        note(f"The pictures could not be written: {error}")
        return result | {"page": None}
    return result | {"page": str(page)}


def _unbiased_weights(run: Run, images: Split) -> Weights:
    """The run's nearest ancestor that never learnt these labels, itself included. Failing that, an ImageNet network."""
    with suppress(UserError):
        for source in _lineage(str(run.folder)):
            if not has_memorised(source, images):
                return _for_images_of(run, open_weights(source))
    small = run.record.preprocessing.side <= SMALL_IMAGE
    name = imagenet_name(NetworkOptions.of({"depth": DEPTH["imagenet"]} if small else PHOTO_NETWORK))
    note(f"The run's layers were trained on these labels, so they are judged by the features of {name}.")
    try:
        return _for_images_of(run, open_weights(name))
    except UserError as error:
        note(f"{error} The run's own features stand in.")
        return open_weights(run.folder)


def _for_images_of(run: Run, weights: Weights) -> Weights:
    """The network under the run's classes and view of an image, with the features that a ridge head does best on."""
    record, own = weights.record, run.record.preprocessing
    preprocessing = own.replace(channels=record.preprocessing.channels)
    if own.side <= SMALL_IMAGE < record.preprocessing.side:
        factor = max(ENLARGEMENT, SMALL_IMAGE // own.side)
        preprocessing = preprocessing.replace(height=factor * own.height, width=factor * own.width)
    head = transfer_head(record.architecture)
    return weights.changed(**dict(run.record.model.interface) | head | {"preprocessing": preprocessing})


def _out_of_fold(weights: Weights, task: ImageLevel, data: Dataset) -> np.ndarray:
    """More images than one head takes are dealt out to several. Copies and groups stay together."""
    model = task.build(weights.record)
    weights.load_into(model, head=False)
    bfloat16 = not find_gpus() and choose_runtime().precision == "mixed_bfloat16"
    images = data.splits["train"]
    groups = np.unique(related_images(images, TrainingImages())[0], return_inverse=True)[1]
    heads = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % -(-len(images) // MAX_IMAGES)
    logits = np.zeros((len(images), len(task.class_names)))
    for head in np.unique(heads):
        part = data.with_splits(train=images.take(heads == head))
        probe = Probe.of(model, weights.record, part, bfloat16=bfloat16, most=len(images))
        logits[heads == head] = probe.fit(probe.training).out_of_fold
    return logits


def _described(suspect: Suspect, images: Split) -> dict[str, Any]:
    source = images.source(suspect.index)
    found = {"file": images.names[suspect.index], "label": suspect.label, "suggested": suspect.suggested}
    return found | {"confidence": suspect.confidence, "path": str(source) if isinstance(source, Path) else None}


def with_pictures(suspects: list[Suspect], images: Split, view: Preprocessing) -> list[tuple[Suspect, Picture]]:
    return [(each, Picture(images.names[each.index], centre_view(images.image(each.index), view))) for each in suspects]


def has_memorised(source: str | None, images: Split) -> bool:
    """Whether these weights are a run's whose layers, or an ancestor's, were trained on any of the images.

    Such layers put a mislabelled image among its wrong class, and leaving it out of the head's fit can't undo that.
    """
    with suppress(UserError):
        for run in map(Run.open, filter(is_run, _lineage(source))):
            if _trained_layers(run):
                return bool(related_images(images, training_images(run, head=False))[1].any())
    return False


def _lineage(source: str | None) -> Iterator[str]:
    """These weights, those that they were trained from, and so on."""
    seen = set()
    while source and source not in seen:
        seen.add(source)
        yield source
        source = Run.open(source).record.settings.weights if is_run(source) else None


def _trained_layers(run: Run) -> bool:
    """False where only the head is known to have been fitted."""
    head = run.record.settings.recipe.phases[0]
    if head.method != "probe" or run.metrics.get("out_of_fold"):
        return head.method != "probe"
    with suppress(OSError), (run.folder / HISTORY_FILE).open(encoding="utf-8", newline="") as file:
        return any(row.get("phase") != head.name for row in csv.DictReader(file))
    return True
