"""Honest splits: copies and groups stay on one side, and nothing that an earlier run trained on is validated on."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from keras_resnet.config.data import SplitOptions
from keras_resnet.console import note, working
from keras_resnet.data.copies import TrainingImages, connected, picture_ids
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.groups import NO_PAIRS, Groups, find_groups, group_links, in_groups_of
from keras_resnet.data.targets import Target, classes_in
from keras_resnet.errors import UserError

FEW_IMAGES = 2000
ENOUGH_TO_FOLLOW, ENOUGH_PER_CLASS = 2000, 20
# The share of the training images that may be left out for leaking into the data's own validation or test split.
MOST_LEFT_OUT = 0.5
NO_GROUPS = "If the groups are not patients, clips or other sources, give --group-column none."

# For each split, a number for each of its images.
Ids = dict[str, np.ndarray]


def check_classes(data: Dataset) -> None:
    if "train" not in data.splits:
        raise UserError(f"{data.source} has no training images, only {' and '.join(data.splits) or 'unusable files'}.")
    trained = classes_in(data.splits["train"].labels)
    for label in sorted(data.unreadable.keys() - trained):
        name = data.unreadable[label]
        raise UserError(
            f"No image of {data.class_names[label]!r} can be read. For example, {name}: {data.left_out[name]}. "
            "Mend those files, or take the class out."
        )
    for part, split in data.splits.items():
        if unknown := classes_in(split.labels) - trained:
            raise UserError(f"The class {data.class_names[min(unknown)]!r} is in {part} but has no training images.")
    if len(trained) < data.splits["train"].target_type.least_classes:
        raise UserError(f"{data.source} has one class, {data.class_names[min(trained)]!r}. Training needs two or more.")


def split_for_training(data: Dataset, seed: int, options: SplitOptions, *, ranks: bool = False) -> Dataset:
    """Hold out a validation split where there is none. `ranks` says that it will rank the trials of a search."""
    check_classes(data)
    ids, found = _find_groups(data)
    pictures, groups, inherited = _related(data.splits, data.inherited, ids)
    scenes = _related(data.splits, data.inherited, ids, found.overlaps)[1]
    seen = data.splits["train"].names[np.isin(groups["train"], inherited)]
    data = replace(_grouped(data, found), conflicts=_conflicts(data, pictures))
    data = _without_leaks(data, pictures, groups, scenes, inherited)
    train = data.splits["train"]
    own = connected(len(train), *group_links(train.groups).T)

    if "val" not in data.splits and options.val_fraction != 0:
        fraction = options.val_fraction or usual_val_fraction(len(train), len(classes_in(train.labels)), ranks)
        barred = np.isin(own, own[_among(train.names, set(seen)) | in_groups_of(train.groups, data.inherited)])
        held_out = stratified_part(train, fraction, seed, own, barred)
        data = data.with_splits(train=train.take(~held_out), val=train.take(held_out))
        if not held_out.any():
            _explain_no_validation(train, bool(barred.any()), ranks)
        train = data.splits["train"]
    if options.train_images and options.train_images < len(train):
        data = data.with_splits(train=train.take(stratified_part(train, options.train_images / len(train), seed)))
    return data


def with_groups(data: Dataset) -> Dataset:
    """The groups that `split_for_training` gives, for data whose split is already recorded."""
    return _grouped(data, _find_groups(data)[1])


def _find_groups(data: Dataset) -> tuple[np.ndarray, Groups]:
    # The matrices are small and the chunks have their own threads. On a busy machine BLAS's made it 14 times as slow.
    with working("Looking for related images"), threadpool_limits(1, "blas"):
        ids = _picture_ids(data.splits, data.inherited)
        return ids, find_groups(data, ids)


def _grouped(data: Dataset, groups: Groups) -> Dataset:
    splits = {part: replace(split, groups=groups.of[part]) for part, split in data.splits.items()}
    inherited = replace(data.inherited, groups=data.inherited.groups | groups.inherited)
    return replace(data, splits=splits, inherited=inherited, notes=(*data.notes, *groups.notes))


def _among(names: np.ndarray, wanted: Container[str]) -> np.ndarray:
    return np.array([name in wanted for name in names], bool)


def usual_val_fraction(images: int, classes: int, ranks: bool) -> float:
    """One run is followed well enough on a few thousand images. Ranking close trials takes all that can be spared."""
    tenth = 0.1 * images if ranks else min(0.1 * images, max(ENOUGH_TO_FOLLOW, ENOUGH_PER_CLASS * classes))
    # The split never shrinks as images are added.
    return max(0.15 * min(images, FEW_IMAGES), tenth) / images


def stratified_part(
    split: Split, fraction: float, seed: int, groups: np.ndarray | None = None, barred: np.ndarray | None = None
) -> np.ndarray:
    """A mask of about `fraction` of each class, in whole `groups`, and never a whole class or a `barred` image.

    Groups are taken in the order of a hash of their content, so the part stays nearly the same as images are added.
    """
    groups = np.arange(len(split)) if groups is None else groups
    strata = split.target_type.strata(split.labels)
    members: dict[int, Counter[int]] = defaultdict(Counter)
    order: dict[int, bytes] = {}
    for group, label, name, content in zip(groups.tolist(), strata, split.groups, split.digests, strict=True):
        members[group][label] += 1
        key = hashlib.sha256(f"{seed} {name or content}".encode()).digest()
        order[group] = min(key, order.get(group, key))
    free = sorted(members.keys() - set(() if barred is None else groups[barred].tolist()), key=order.__getitem__)

    total, taken, chosen = Counter(strata), Counter[int](), set()
    wanted = {label: max(1, round(fraction * count)) for label, count in total.items()}

    def take(group: int) -> None:
        if all(taken[label] + count < total[label] for label, count in members[group].items()):
            chosen.add(group)
            taken.update(members[group])

    for group in free:
        # A group is taken if at least half of it is still wanted.
        useful = sum(min(count, max(0, wanted[label] - taken[label])) for label, count in members[group].items())
        if 2 * useful >= members[group].total():
            take(group)
    # A class whose groups are all too large gives its smallest.
    for group in sorted(free, key=lambda group: members[group].total()) if len(taken) < len(total) else ():
        if any(label not in taken for label in members[group]):
            take(group)
    return np.isin(groups, list(chosen))


def related_images(split: Split, inherited: TrainingImages) -> tuple[np.ndarray, np.ndarray]:
    """Each image's group as a number, which its copies share too, and whether an earlier run trained on that."""
    _, groups, seen = _related({"all": split}, inherited, _picture_ids({"all": split}, inherited))
    return groups["all"], np.isin(groups["all"], seen)


def _picture_ids(parts: dict[str, Split], inherited: TrainingImages) -> np.ndarray:
    return picture_ids(np.concatenate([*(split.signatures for split in parts.values()), inherited.signatures]))


def _related(
    parts: dict[str, Split], inherited: TrainingImages, ids: np.ndarray, links: np.ndarray = NO_PAIRS
) -> tuple[Ids, Ids, np.ndarray]:
    """Number the pictures, and the groups that copies, the readers and `links` make. Add those trained on before."""
    splits = list(parts.values())
    count, ends = sum(map(len, splits)), np.cumsum([len(split) for split in splits])[:-1]
    given, names = (np.concatenate([getattr(split, key) for split in splits]) for key in ("groups", "names"))
    groups = connected(len(ids), *np.concatenate([ids[group_links(given)], links]).T)[ids]
    known = in_groups_of(given, inherited) | _among(names, inherited.names)
    pictures, own = (dict(zip(parts, np.split(each[:count], ends), strict=True)) for each in (ids, groups))
    return pictures, own, np.concatenate([groups[count:], groups[:count][known]])


def _conflicts(data: Dataset, pictures: Ids) -> tuple[str, ...]:
    first: dict[int, tuple[str, Target]] = {}
    found = []
    for part, split in data.splits.items():
        for picture, name, target in zip(pictures[part].tolist(), split.names, split.labels, strict=True):
            other, earlier = first.setdefault(picture, (name, target))
            if earlier is not target and not earlier.agrees_with(target):
                both = " and ".join(repr(each.describe(data.class_names)) for each in (earlier, target))
                found.append(f"{other} and {name} are the same image under two {target.plural}, {both}")
    return tuple(found)


def _without_leaks(data: Dataset, pictures: Ids, groups: Ids, scenes: Ids, inherited: np.ndarray) -> Dataset:
    """Leave related images in one split: the last that has them, or the training split if it can't do without them.

    Only copies and the data's own `groups` set validation against test images. `scenes` also joins those that overlap.
    """
    splits, train, scored = data.splits, data.splits["train"], [part for part in ("test", "val") if part in data.splits]
    # Why each image is left out, or "".
    reasons = {part: np.full(len(split), "", object) for part, split in splits.items()}

    def leaks(part: str, others: Iterable[str], sets: Ids) -> np.ndarray:
        copy_of, group_of = dict[int, str](), dict[int, str]()
        for other in filter(splits.__contains__, others):
            for row in np.flatnonzero(reasons[other] == ""):
                copy_of.setdefault(pictures[other][row], f"a copy of {splits[other].names[row]} ({other})")
                group_of.setdefault(sets[other][row], f"in one group with {splits[other].names[row]} ({other})")
        own = zip(pictures[part].tolist(), sets[part].tolist(), strict=True)
        return np.array([copy_of.get(picture) or group_of.get(group, "") for picture, group in own], object)

    if "val" in splits:
        reasons["val"] = leaks("val", ["test"], groups)
        reasons["val"][np.isin(groups["val"], inherited)] = "an earlier run trained on it"
    if sum(why.startswith("in one group") for why in leaks("train", scored, groups)) > len(train) / 2:
        raise UserError(f"Most training images share a group with validation or test images. {NO_GROUPS}")
    reasons["train"] = leaks("train", scored, scenes)
    leaking = reasons["train"] != ""
    left, too_many = classes_in(train.labels[~leaking]), leaking.mean() > MOST_LEFT_OUT
    needed = leaking & np.array([too_many or not left.issuperset(target.present) for target in train.labels])
    reasons["train"][np.isin(scenes["train"], scenes["train"][needed])] = ""
    for part in scored if needed.any() else ():
        reasons[part] = np.where(reasons[part] == "", leaks(part, ["train"], scenes), reasons[part])

    kept = {part: split.take(reasons[part] == "") for part, split in splits.items()}
    pairs = (pair for part in [*scored, "train"] for pair in zip(splits[part].names, reasons[part], strict=True))
    seen = (
        splits["test"].names[np.isin(groups["test"], inherited) & (reasons["test"] == "")] if "test" in splits else ()
    )
    copies = tuple(f"{name} (test) was trained on by an earlier run" for name in seen)
    left_out = data.left_out | {name: why for name, why in pairs if why}
    return replace(data, left_out=left_out, copies=copies).with_splits(**kept)


def _explain_no_validation(train: Split, inherited: bool, needed: bool) -> None:
    if inherited:
        cause = "An earlier run trained on all images that could be held out, so none is left for validation."
        if needed:
            raise UserError(f"{cause} Add new images.")
        note(f"{cause} Add new images to get a validation score.")
    elif any(train.groups):
        cause = "No group of copies or related images can be held out for validation without taking a whole class."
        raise UserError(f"{cause} Add images. {NO_GROUPS}")
    else:
        raise UserError("No class has two different images, so none can be held out for validation. Add images.")
