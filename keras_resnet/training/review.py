"""Find the images of a run that are probably mislabelled."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.config.architecture import SMALL_IMAGE, NetworkOptions
from keras_resnet.config.defaults import DEPTH, PHOTO_NETWORK
from keras_resnet.config.model import transfer_head
from keras_resnet.console import note
from keras_resnet.data.copies import TrainingImages
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoded import signed
from keras_resnet.data.sources import DataLike
from keras_resnet.data.splitting import related_images, with_groups
from keras_resnet.data.views import centre_view
from keras_resnet.errors import UserError
from keras_resnet.inference.features import pooled_features
from keras_resnet.inference.run_data import run_data
from keras_resnet.models.heads import pooled_maps
from keras_resnet.models.pretrained.sources import imagenet_name, open_weights
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.reports.run_report import Picture, write_review_page
from keras_resnet.runs import REVIEW_FILE, Run, is_run
from keras_resnet.runtime.gpus import find_gpus
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import ImageLevel, require, task_of
from keras_resnet.tasks.image_level import Suspect
from keras_resnet.training.probe import MAX_IMAGES, Probe
from keras_resnet.training.suspects import has_memorised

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
    task = require(task_of(opened.record), ImageLevel, "review")
    dataset = run_data(opened, data)
    train = signed(dataset.splits["train"])
    images = signed(dataset.splits["val"]).followed_by(train) if "val" in dataset.splits else train
    if len(images) < 2:
        raise UserError(f"{dataset.source} has under two readable images of {folder}. Give those with --data.")
    if missing := sum(map(len, opened.split.values())) - len(images):
        note(f"{missing} of the run's images have moved or can't be read, and are not reviewed.")

    images = with_groups(replace(dataset, splits={"train": images})).splits["train"]
    judge = _for_images_of(opened, open_weights(weights)) if weights else _unbiased_weights(opened, images)
    if memorised := has_memorised(judge.source, images):
        note("This network was trained on these labels and may have memorised the wrong ones, so some will be missed.")
    logits, targets = _out_of_fold(judge, task, images), task.targets(images.labels)
    suspects = task.suspects(logits, targets)
    result = {
        "suspects": [_described(suspect, images) for suspect in suspects],
        "count": len(images),
        "data": dataset.source,
        "features": judge.source,
        "features_trained_on_labels": memorised,
    }
    return result | {"page": _write_page(opened, suspects, images, result)}


def _unbiased_weights(run: Run, images: Split) -> Weights:
    """The run's nearest ancestor that never learnt these labels, itself included. Failing that, an ImageNet network."""
    source: str | None = str(run.folder)
    seen = set()
    with suppress(UserError):
        while source and source not in seen:
            if not has_memorised(source, images):
                return _for_images_of(run, open_weights(source))
            seen.add(source)
            source = Run.open(source).record.settings.weights
    own = run.record.preprocessing
    small = own.side <= SMALL_IMAGE
    name = imagenet_name(NetworkOptions.of({"depth": DEPTH["imagenet"]} if small else PHOTO_NETWORK))
    note(f"The run's layers were trained on these labels, so they are judged by the features of {name}.")
    try:
        weights = open_weights(name)
    except UserError as error:
        note(f"{error} The run's own features stand in.")
        return open_weights(run.folder)
    return _for_images_of(run, weights)


def _for_images_of(run: Run, weights: Weights) -> Weights:
    """The network under the run's classes and view of an image, with the features that a ridge head does best on."""
    record, own = weights.record, run.record.preprocessing
    preprocessing = own.replace(channels=record.preprocessing.channels)
    if own.side <= SMALL_IMAGE < record.preprocessing.side:
        factor = max(ENLARGEMENT, SMALL_IMAGE // own.side)
        preprocessing = preprocessing.replace(height=factor * own.height, width=factor * own.width)
    head = transfer_head(record.architecture)
    return weights.changed(**dict(run.record.interface) | head | {"preprocessing": preprocessing})


def _out_of_fold(weights: Weights, task: ImageLevel, images: Split) -> np.ndarray:
    """More images than one head takes are dealt out to several. Copies and groups stay together."""
    model = task.build(weights.record)
    weights.load_into(model, head=False)
    bfloat16 = not find_gpus() and choose_runtime().precision == "mixed_bfloat16"
    units = np.unique(related_images(images, TrainingImages())[0], return_inverse=True)[1]
    heads = np.random.default_rng(0).permutation(units.max() + 1)[units] % -(-len(images) // MAX_IMAGES)
    logits, widths = np.zeros((len(images), len(task.class_names))), [x.shape[-1] for x in pooled_maps(model)]
    for head in np.unique(heads):
        own = heads == head
        part, everyone = images.take(own), np.ones(own.sum(), bool)
        features = pooled_features(model, weights.record, part, bfloat16=bfloat16)
        probe = Probe(task, part, features, everyone, units[own], ~everyone, widths, balanced=True)
        logits[own] = probe.fit(everyone).out_of_fold
    return logits


def _described(suspect: Suspect, images: Split) -> dict[str, Any]:
    source = images.source(suspect.index)
    return {
        "file": images.names[suspect.index],
        "label": suspect.label,
        "suggested": suspect.suggested,
        "confidence": suspect.confidence,
        "path": str(source) if isinstance(source, Path) else None,
    }


def _write_page(run: Run, suspects: list[Suspect], images: Split, result: dict[str, Any]) -> str | None:
    pictures = [
        (each, Picture(images.names[each.index], centre_view(images.image(each.index), run.record.preprocessing)))
        for each in suspects[:SHOWN]
    ]
    try:
        write_review_page(run.folder / REVIEW_FILE, pictures, result)
    except OSError as error:
        note(f"The pictures could not be written: {error}")
        return None
    return str(run.folder / REVIEW_FILE)
