"""Match names as people and file systems spell them, and a data set's classes to a model's."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.labels import classes_in, renumbered, unsure_classes_in
from keras_resnet.errors import UserError


def as_text(name: str) -> str:
    # macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def match_name(name: str, known: Sequence[str]) -> str | None:
    """The known name that `name` stands for: itself, or the only one that differs just in case or accent coding."""
    if name in known:
        return name
    alike = [other for other in known if as_text(other).casefold() == as_text(name).casefold()]
    return alike[0] if len(alike) == 1 else None


def model_positions(dataset: Dataset, labels: Iterable[int], names: Sequence[str]) -> dict[int, int]:
    """Where each of these labels is among the model's classes, matched by name. Those that it lacks are left out."""
    by_position = not dataset.named and not all(name.isdigit() for name in names)
    # ImageNet's names list synonyms after commas, and a folder is named by the first.
    short = [name.split(",")[0] for name in names]
    position = {}
    for label in labels:
        name = dataset.class_names[label]
        if by_position and int(name) < len(names):
            position[label] = int(name)
        elif known := match_name(name, names):
            position[label] = names.index(known)
        elif (known := match_name(name, short)) and short.count(known) == 1:
            position[label] = short.index(known)
    return position


def model_labels(dataset: Dataset, split: Split, names: Sequence[str]) -> np.ndarray:
    """The split's labels as positions among the model's classes."""
    present = classes_in(split.labels)
    position = model_positions(dataset, present | unsure_classes_in(split.labels), names)
    if missing := present - position.keys():
        name = dataset.class_names[min(missing)]
        some = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
        raise UserError(f"The model has no class {name!r}. Rename or remove it; the model's classes are {some}.")
    return renumbered(split.labels, position)


def relabelled(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """The same images under a model's classes."""
    splits = {part: replace(s, labels=model_labels(dataset, s, names)) for part, s in dataset.splits.items()}
    return replace(dataset, class_names=tuple(names), splits=splits)
