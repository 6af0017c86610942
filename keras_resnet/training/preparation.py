"""Prepare data for training: decode it, split it, and say what was found. A job that resumes keeps its choices."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_resnet.config.data import SplitOptions
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import WHOLE_MIN_AREA, usual_crop, usual_phases
from keras_resnet.config.record import differences
from keras_resnet.config.settings import TrainSettings
from keras_resnet.console import note
from keras_resnet.data.augmentation import JITTER
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.decoded import decode_once, measure_pixel_range
from keras_resnet.data.labels import class_counts
from keras_resnet.data.mirroring import may_mirror
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.data.splitting import check_classes, split_for_training, with_groups
from keras_resnet.inference.run_data import training_images
from keras_resnet.left_out import SHOWN_NAMES, describe_left_out
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.runs import MANIFEST_FILE, Run, is_run, refuse
from keras_resnet.training.job import recipe_name, same_classifier
from keras_resnet.training.kept_head import ridge_needs_head, shared_classes

# With these settings, the user has said which images train.
SIZES = {"val_fraction", "train_images"}
MAX_NOTES, MAX_CLASSES_NAMED = 10, 200


def open_training_data(folder: Path, data: DataLike, settings: TrainSettings) -> Dataset:
    """Read DATA for the job in `folder`. If that has begun, the same folders of a tree are the classes."""
    earlier = Run.begun(folder)
    if earlier:
        return open_data(data, settings, earlier.class_names, task=earlier.record.task)
    return open_data(data, settings)


def prepare_data(
    data: Dataset, weights: Weights, settings: TrainSettings, folder: Path, cache: Path, *, ranks: bool = False
) -> Dataset:
    """`ranks` says that validation will rank the trials of a search."""
    check_classes(data)
    options, earlier = SplitOptions.of(settings.given(SplitOptions)), Run.begun(folder)
    data = replace(data, options=options, files=data.manifest())
    data = replace(data, may_fit_val="val" not in data.splits and not options.given(SplitOptions).keys() & SIZES)
    if earlier:
        refuse(folder, _changes(earlier, data, options))

    preprocessing = _preprocessing(data, weights.record.preprocessing, settings, earlier)
    keep_whole = preprocessing.resize != "crop" and (
        settings.resize is not None or data.is_elongated(preprocessing.height, preprocessing.width)
    )
    keep_whole = earlier.record.settings.recipe.min_area == WHOLE_MIN_AREA if earlier else keep_whole
    # Scale jitter crops from larger pictures than validation sees.
    crop = usual_crop(recipe_name(settings, weights, data), weights.record.architecture, preprocessing.side, keep_whole)
    data = decode_once(
        data, preprocessing, cache, round(preprocessing.side * JITTER[1]) if crop == "scale_jitter" else None
    )
    if weights.source and is_run(weights.source):
        data = _with_inheritance(data, Run.open(weights.source), weights, settings, earlier)
    if earlier:
        recorded, flip = earlier.record.data, earlier.record.settings.recipe.flip
        data = with_groups(data).with_recorded_split(earlier.split)
        data = replace(data, left_out=recorded.left_out, copies=recorded.copies, conflicts=recorded.conflicts)
    else:
        # Judged before the split, so that the answer is the same for every seed.
        flip = may_mirror(data.splits["train"], large=data.is_large) if "train" in data.splits else False
        data = split_for_training(data, settings.seed, options, ranks=ranks)
    _describe(data)
    return replace(data, flip=flip, keep_whole=keep_whole)


def _with_inheritance(
    data: Dataset, parent: Run, weights: Weights, settings: TrainSettings, earlier: Run | None
) -> Dataset:
    """Whether the parent's head is kept decides which images validation must avoid."""
    descends = usual_phases(recipe_name(settings, weights, data))[0].method != "probe"
    with_head, shared = training_images(parent), len(shared_classes(weights, data))
    if earlier and earlier.record.settings.weights == weights.source:
        carries = earlier.record.settings.carries_head
    elif descends:
        carries = shared > 0 and not same_classifier(weights, data)
    else:
        carries = ridge_needs_head(weights, data, with_head)
    if carries:
        dropped = len(parent.class_names) - shared
        note(
            f"The head starts from that of {parent.folder} for {shared} of the {len(data.class_names)} classes, "
            "and no image that it was fitted on is validated on."
            + (f" {dropped} of its classes are not in this data, and are dropped." if dropped else "")
        )
    inherited = with_head if descends or carries else training_images(parent, head=False)
    return replace(data, inherited=inherited, carries_head=carries)


def _preprocessing(data: Dataset, chosen: Preprocessing, settings: TrainSettings, earlier: Run | None) -> Preprocessing:
    if earlier:
        recorded = earlier.record.preprocessing
        if recorded.shape == chosen.shape and settings.resize in (None, recorded.resize):
            return recorded
    return chosen.replace(pixel_range=measure_pixel_range(data.splits["train"])) if data.deep else chosen


def _changes(earlier: Run, data: Dataset, options: SplitOptions) -> list[str]:
    """The settings and files that differ from those that the job began with."""
    recorded, manifest = earlier.record.data, earlier.folder / MANIFEST_FILE
    changes = differences(dict(recorded.options), dict(options)) if recorded.options else []
    if manifest.is_file():
        before = json.loads(manifest.read_bytes())
        now, changed = (
            set(data.files),
            [name for name in data.files if before.get(name, data.files[name]) != data.files[name]],
        )
    else:
        # Format version 1 has only the names in its splits. The fingerprint shows any other change.
        before, changed = {name for names in earlier.split.values() for name in names}, []
        now = {name for part, split in data.splits.items() if part != "test" for name in split.names}
        now = now & before if options.train_images else now - set(recorded.left_out)
    files = {"added": sorted(now - set(before)), "missing": sorted(set(before) - now), "changed or relabelled": changed}
    for kind, names in files.items():
        if names:
            changes.append(f"{kind}: {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if names[3:] else ""))
    return changes


def _describe(data: Dataset) -> None:
    for line in data.notes:
        note(line)
    for problem in [*describe_left_out(data.left_out), *data.conflicts[:MAX_NOTES], *data.copies[:MAX_NOTES]]:
        note(problem)
    if len(data.left_out) > SHOWN_NAMES:
        note(f"{len(data.left_out):,} are left out in all. The report and run.json name each.")
    if len(data.conflicts) > MAX_NOTES:
        note(f"{len(data.conflicts):,} images are under two classes. The report and run.json name each.")
    if data.copies:
        note(f"{len(data.copies)} scored images were trained on, which inflates the scores. run.json lists all.")
    labels = np.concatenate([split.labels for part, split in data.splits.items() if part != "test"])
    counts = class_counts(labels, len(data.class_names))
    named = [f"{name} ({counts[label]})" for label, name in enumerate(data.class_names[:MAX_CLASSES_NAMED])]
    more = len(data.class_names) - len(named)
    note(
        f"Classes, with their training and validation images: {', '.join(named)}"
        + (f" and {more} more" if more else "")
    )
