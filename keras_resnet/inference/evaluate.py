"""Score one model or an ensemble on labelled images."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_resnet.console import note, progress
from keras_resnet.data.class_names import model_labels
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.inference.classifier import Classifier
from keras_resnet.inference.load import ModelLike, load
from keras_resnet.inference.multi_view import MultiScale, TenCrops
from keras_resnet.inference.scores import score


def evaluate(
    models: ModelLike | Sequence[ModelLike], data: DataLike, *, crops: int = 1, multi_scale: bool = False
) -> dict[str, Any]:
    """Score the test split, else the validation split, else all images. Several models are averaged."""
    if crops not in (1, 10) or (crops == 10 and multi_scale):
        raise UserError("Choose one of: 1 crop, 10 crops, or multi-scale.")
    dataset = open_data(data)
    listed = [models] if isinstance(models, str | os.PathLike | Classifier) else models
    classifiers = [load(model) for model in listed]
    if crops == 10 or multi_scale:
        classifiers = [(MultiScale if multi_scale else TenCrops)(each) for each in classifiers]
    names = classifiers[0].class_names
    for other in classifiers[1:]:
        if odd := set(names) ^ set(other.class_names):
            raise UserError(f"An ensemble's models need the same classes, but only some have {min(odd)!r}.")
    part, split = scored_split(dataset)
    labels = model_labels(dataset, split, names)

    summed, usable = np.zeros((len(split), len(names))), np.ones(len(split), bool)
    left_out = dict(dataset.left_out)
    with progress("Evaluating", len(split) * len(classifiers)) as bar:
        for classifier in classifiers:
            order = slice(None) if classifier.class_names == names else list(map(classifier.class_names.index, names))
            for index, row in enumerate(classifier.stream(split.source, range(len(split)))):
                if isinstance(row, UnreadableImage):
                    usable[index], left_out[split.names[index]] = False, str(row)
                else:
                    summed[index] += row[order]
                bar.update()
    for name, reason in left_out.items():
        note(f"Left out {name}: {reason}")
    if not usable.any():
        raise UserError(f"No image of {dataset.source} could be decoded.")
    return score(summed[usable] / len(classifiers), labels[usable], names) | {"split": part, "left_out": left_out}


def scored_split(dataset: Dataset) -> tuple[str, Split]:
    for part in ("test", "val"):
        if part in dataset.splits:
            return part, dataset.splits[part]
    return "all", next(iter(dataset.splits.values()))
