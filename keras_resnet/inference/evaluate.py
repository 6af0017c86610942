"""Score one model or an ensemble on labelled images."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_resnet.console import note, progress
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.photos import match_name
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.inference.classifier import Classifier, MultiScale, TenCrops
from keras_resnet.inference.load import ModelLike, load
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
            for index, row in enumerate(classifier.stream(split.image, range(len(split)))):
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


def scored_split(dataset: Dataset, order: Sequence[str] = ("test", "val")) -> tuple[str, Split]:
    for part in order:
        if part in dataset.splits:
            return part, dataset.splits[part]
    return "all", next(iter(dataset.splits.values()))


def model_labels(dataset: Dataset, split: Split, names: Sequence[str]) -> np.ndarray:
    """The split's labels as positions among the model's classes, matched by name."""
    by_position = not dataset.named and not all(name.isdigit() for name in names)
    # ImageNet's names list synonyms after commas, and a folder is named by the first.
    short = [name.split(",")[0] for name in names]
    position = np.zeros(len(dataset.class_names), int)
    for label in np.unique(split.labels):
        name = dataset.class_names[label]
        if by_position and int(name) < len(names):
            position[label] = int(name)
        elif known := match_name(name, names):
            position[label] = names.index(known)
        elif (known := match_name(name, short)) and short.count(known) == 1:
            position[label] = short.index(known)
        else:
            some = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
            raise UserError(f"The model has no class {name!r}. Rename or remove it; the model's classes are {some}.")
    return position[split.labels]
