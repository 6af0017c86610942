"""Stratified, seeded splits that keep identical images on one side."""

from collections import Counter
from dataclasses import replace

import numpy as np

from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.errors import UserError

FEW_IMAGES = 2000
ENOUGH_TO_FOLLOW, ENOUGH_PER_CLASS = 2000, 20


def stratified_part(split: Split, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of each class. It never takes a class whole."""
    rng = np.random.default_rng(seed)
    _, groups = np.unique(split.digests.astype(str), return_inverse=True)
    chosen = np.zeros(groups.max() + 1, bool)
    kept = np.zeros_like(chosen)
    for label in np.unique(split.labels):
        members = groups[split.labels == label]
        sizes = Counter(members.tolist())
        # One image of each class stays, even where a copy of it is filed under a later class.
        order = sorted(rng.permutation(sorted(sizes)), key=lambda group: chosen[group])
        kept[order[0]] = True
        wanted = max(1, round(fraction * len(members))) - chosen[members].sum()
        for group in order:
            if wanted > 0 and not (kept[group] or chosen[group]):
                chosen[group] = True
                wanted -= sizes[group]
    return chosen[groups]


def without_copies(data: Dataset) -> Dataset:
    """Leave each image only in the last split that has it, so that nothing is scored on what it was fitted to."""
    kept: dict[str, Split] = {}
    later: dict[str, str] = {}
    left_out = dict(data.left_out)
    for part in filter(data.splits.__contains__, ("test", "val", "train")):
        split = data.splits[part]
        copied = np.array([content in later for content in split.digests], bool)
        if part == "train":
            # Where a whole class is scored on its training images, there is nothing else to learn it from.
            copied &= np.isin(split.labels, split.labels[~copied])
        left_out |= {split.names[row]: f"a copy of {later[split.digests[row]]}" for row in np.flatnonzero(copied)}
        kept[part] = split.take(~copied)
        later = {content: f"{name} ({part})" for name, content in zip(split.names, split.digests, strict=True)} | later
    return replace(data, left_out=left_out).with_splits(**kept)


def usual_val_fraction(images: int, classes: int, ranks: bool) -> float:
    """One run is followed well enough on a few thousand images. Ranking close trials takes all that can be spared."""
    if images < FEW_IMAGES:
        return 0.15
    return 0.1 if ranks else min(0.1, max(ENOUGH_TO_FOLLOW, ENOUGH_PER_CLASS * classes) / images)


def for_training(
    data: Dataset, seed: int, val_fraction: float | None = None, limit: int | None = None, *, ranks: bool = False
) -> Dataset:
    """Check that the data can be learnt from, and hold out a validation split where there is none."""
    if "train" not in data.splits:
        raise UserError(f"{data.source} has no training images, only {' and '.join(data.splits) or 'unusable files'}.")
    train = data.splits["train"]
    trained = set(train.labels.tolist())
    for part, split in data.splits.items():
        if unknown := set(split.labels.tolist()) - trained:
            raise UserError(f"The class {data.class_names[min(unknown)]!r} is in {part} but has no training images.")
    if len(trained) < 2:
        raise UserError(f"{data.source} has one class, {data.class_names[min(trained)]!r}. Training needs two or more.")

    if "val" not in data.splits and val_fraction != 0:
        held_out = stratified_part(train, val_fraction or usual_val_fraction(len(train), len(trained), ranks), seed)
        if not held_out.any():
            raise UserError("No class has two different images, so none can be held out for validation. Add images.")
        data = data.with_splits(train=train.take(~held_out), val=train.take(held_out))
        train = data.splits["train"]
    if limit and limit < len(train):
        data = data.with_splits(train=train.take(stratified_part(train, limit / len(train), seed)))
    return data
