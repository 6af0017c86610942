"""Data for training: decoded, split and described. `kr.dataset` gives the same as the inputs of `model.fit`."""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from keras_resnet.config.data import SplitOptions
from keras_resnet.config.model import ClassNames
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import PRESETS, WHOLE_MIN_AREA
from keras_resnet.config.record import differences
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.sketch import Sketch
from keras_resnet.console import note
from keras_resnet.data.augmentation import JITTER
from keras_resnet.data.batches import EvaluationBatches, TrainingBatches
from keras_resnet.data.cache import TemporaryFolder, decode_once
from keras_resnet.data.dataset import PARTS, Dataset
from keras_resnet.data.loader import Loader
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.data.splitting import check_classes, split_for_training, with_groups
from keras_resnet.data.statistics import may_mirror, measure_pixel_range
from keras_resnet.data.targets import class_counts
from keras_resnet.errors import UserError
from keras_resnet.inference.fitted import training_images
from keras_resnet.left_out import SHOWN_NAMES, describe_left_out, some_of
from keras_resnet.models.pretrained.weights import Weights
from keras_resnet.runs import MANIFEST_FILE, Run, is_run, refuse
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.tasks import TASKS, Classify, ImageLabels
from keras_resnet.training.initialization import ridge_needs_head, same_classifier, shared_classes
from keras_resnet.training.plan import Job, make_job, preset_for, weights_for_any_network
from keras_resnet.training.ridge import RidgeHead

# The settings of `train` that `kr.dataset` takes.
OPTIONS = (
    *SplitOptions.model_fields,
    *("size", "resize", "seed", "recipe", "batch_size", "flip", "mixup", "cutmix", "randaugment", "balance_classes"),
)
MAX_NOTES, MAX_CLASSES_NAMED = 10, 200


def open_training_data(data: DataLike, settings: TrainSettings, earlier: Run | None) -> Dataset:
    """For a job that has begun, the same folders of a tree are the classes."""
    if earlier:
        return open_data(data, settings, earlier.class_names, task=earlier.record.task)
    return open_data(data, settings)


def prepare_data(
    data: Dataset,
    weights: Weights,
    settings: TrainSettings,
    cache: Path,
    earlier: Run | None = None,
    *,
    ranks: bool = False,
) -> Dataset:
    """A job that resumes keeps the `earlier` run's choices. `ranks` says that validation ranks a search's trials."""
    check_classes(data)
    options, preset = SplitOptions.of(settings.given(SplitOptions)), preset_for(settings, weights, data)
    # With any of these, the user has said which images train.
    chosen = "val" in data.splits or options.val_fraction is not None or options.train_images
    data = replace(data, options=options, files=data.manifest(), may_fit_val=not chosen)
    if earlier:
        refuse(earlier.folder, _changes(earlier, data, options))

    preprocessing = _preprocessing(data, weights.record.preprocessing, settings, earlier)
    keep_whole = preprocessing.resize != "crop" and (
        settings.resize is not None or data.needs_whole_pictures(preprocessing.height, preprocessing.width)
    )
    keep_whole = earlier.record.settings.recipe.min_area == WHOLE_MIN_AREA if earlier else keep_whole
    # Scale jitter crops from larger pictures than validation sees.
    jitters = preset.crop_for(weights.record.architecture, preprocessing.side, keep_whole) == "scale_jitter"
    data = decode_once(data, preprocessing, cache, round(preprocessing.side * JITTER[1]) if jitters else None)
    if weights.source and is_run(weights.source):
        data = _with_inheritance(data, Run.open(weights.source), weights, preset.fits_head, earlier)
    if earlier:
        recorded, flip = earlier.record.data, earlier.record.settings.recipe.flip
        data = with_groups(data).with_recorded_split(earlier.split, recorded.left_out)
        data = replace(data, left_out=recorded.left_out, copies=recorded.copies, conflicts=recorded.conflicts)
    else:
        # Judged before the split, so that the answer is the same for every seed.
        flip = "train" in data.splits and may_mirror(data.splits["train"], large=data.is_large)
        data = split_for_training(data, settings.seed, options, ranks=ranks)
    _describe(data)
    return replace(data, flip=flip, keep_whole=keep_whole)


def _with_inheritance(data: Dataset, parent: Run, weights: Weights, fits_head: bool, earlier: Run | None) -> Dataset:
    """Whether the parent's head is kept decides which images validation must avoid."""
    with_head, shared = training_images(parent), len(shared_classes(weights, data))
    if earlier and earlier.record.settings.weights == weights.source:
        carries = earlier.record.settings.carries_head
    elif fits_head:
        carries = ridge_needs_head(weights, data, with_head)
    else:
        carries = shared > 0 and not same_classifier(weights, data)
    if carries:
        dropped = len(parent.class_names) - shared
        note(
            f"The head starts from that of {parent.folder} for {shared} of the {len(data.class_names)} classes, "
            "and no image that it was fitted on is validated on."
            + (f" {dropped} of its classes are not in this data, and are dropped." if dropped else "")
        )
    inherited = with_head if carries or not fits_head else training_images(parent, head=False)
    return replace(data, inherited=inherited, carries_head=carries)


def _preprocessing(data: Dataset, chosen: Preprocessing, settings: TrainSettings, earlier: Run | None) -> Preprocessing:
    if earlier:
        recorded = earlier.record.preprocessing
        if recorded.shape == chosen.shape and settings.resize in (None, recorded.resize):
            return recorded
    return chosen.replace(pixel_range=measure_pixel_range(data.splits["train"])) if data.has_16_bit else chosen


def _changes(earlier: Run, data: Dataset, options: SplitOptions) -> list[str]:
    """The settings and files that differ from those that the job began with."""
    recorded, manifest = earlier.record.data, earlier.folder / MANIFEST_FILE
    changes = differences(dict(recorded.options), dict(options)) if recorded.options else []
    if manifest.is_file():
        before, now = json.loads(manifest.read_bytes()), set(data.files)
        changed = [name for name, digest in data.files.items() if before.get(name, digest) != digest]
    else:
        # Format version 1 has only the names in its splits. The fingerprint shows any other change.
        before, changed = {name for names in earlier.split.values() for name in names}, []
        now = {name for part, split in data.splits.items() if part != "test" for name in split.names}
        now = now & before if options.train_images else now - set(recorded.left_out)
    files = {"added": sorted(now - set(before)), "missing": sorted(set(before) - now), "changed or relabelled": changed}
    for kind, names in files.items():
        if names:
            changes.append(f"{kind}: {some_of(names)}")
    return changes


def _describe(data: Dataset) -> None:
    kind = data.splits["train"].target_type.plural
    for line in *data.notes, *describe_left_out(data.left_out), *data.conflicts[:MAX_NOTES], *data.copies[:MAX_NOTES]:
        note(line)
    if len(data.left_out) > SHOWN_NAMES:
        note(f"{len(data.left_out):,} are left out in all. The report and run.json name each.")
    if len(data.conflicts) > MAX_NOTES:
        note(f"{len(data.conflicts):,} images are under two {kind}. The report and run.json name each.")
    if data.copies:
        note(f"{len(data.copies)} test images were trained on before, which inflates the scores. See run.json.")
    labels = np.concatenate([split.labels for part, split in data.splits.items() if part != "test"])
    counts = class_counts(labels, len(data.class_names))
    named = [f"{name} ({counts[label]})" for label, name in enumerate(data.class_names)]
    note(f"{kind.capitalize()}, with their training and validation images: {some_of(named, MAX_CLASSES_NAMED)}")


@dataclass(frozen=True)
class Splits:
    """What `kr.dataset` gives. `val` and `test` are None where the data has no such split."""

    train: TrainingBatches = field(repr=False)
    val: EvaluationBatches | None = field(repr=False)
    test: EvaluationBatches | None = field(repr=False)
    class_names: ClassNames
    # Images in each split.
    counts: dict[str, int]
    job: Job = field(repr=False)
    originals: Dataset = field(repr=False)
    # By the digest of each kernel that `fit_head` fitted on this data, the head that fine-tuning restarts from.
    restart_heads: dict[str, RidgeHead] = field(default_factory=dict, repr=False)

    @property
    def task(self) -> str:
        """The task's name, such as "classify", "multilabel" or "detect"."""
        return self.job.task.name

    @property
    def preprocessing(self) -> Preprocessing:
        return self.job.plan.preprocessing

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.preprocessing.shape

    @property
    def files(self) -> dict[str, list[str]]:
        """Each split's image names. For `val` and `test` they are in the order of the batches."""
        batches = {part: getattr(self, part) for part in self.counts}
        return {part: each.originals.splits["train"].names.tolist() for part, each in batches.items()}


def job_of(data: Splits, caller: str) -> Job:
    if not isinstance(data, Splits):
        raise UserError(f"{caller} takes what kr.dataset gives, not {type(data).__name__}. Call kr.dataset(DATA).")
    return data.job


@own_random_state()
def dataset(data: DataLike, *, label_mode: Literal["int", "categorical", "masked"] = "int", **options: Any) -> Splits:
    """Read, split and cache DATA as `train` does. `.train`, `.val` and `.test` give (images, labels) batches.

    Args:
        data: any DATA.
        label_mode: "int" is for `sparse_categorical_crossentropy`, and "categorical" gives one-hot rows. With several
            labels an image, labels are always rows of 0 and 1, for `binary_crossentropy`. That loss can't pass over
            an unsure label, so images with one are in the batches only with "masked", for `MaskedBinaryCrossentropy`.
        **options: as for `train`. `recipe` chooses the augmentation: "finetune" for photos, else "fast".
            With `balance_classes=True`, training batches also have sample weights.
    """
    if unknown := options.keys() - OPTIONS:
        raise UserError(f"Unknown setting {min(unknown)!r}. The settings are: {', '.join(OPTIONS)}.")
    if label_mode not in ("int", "categorical", "masked"):
        raise UserError(f"label_mode must be 'int', 'categorical' or 'masked', not {label_mode!r}.")
    settings = TrainSettings.gather(None, options)
    opened, cache = open_data(data, settings), TemporaryFolder()
    recipe = settings.recipe or TASKS[opened.task].defaults.recipe or ("finetune" if opened.photos else "fast")
    settings = settings.replace(recipe=recipe, balance_classes=bool(settings.balance_classes))
    weights = weights_for_any_network(settings, opened, PRESETS[recipe])
    job = make_job(weights, prepare_data(opened, weights, settings, cache.path), settings)
    # `fit_head` and the scores still use every label that is known.
    batched = job if label_mode == "masked" else _without_unsure(job)
    task, plan, splits = job.task, batched.plan, batched.data.splits
    sparse = label_mode == "int" and isinstance(task, Classify)
    if sparse and (plan.recipe.mixup or plan.recipe.cutmix):
        raise UserError("Mixup and CutMix blend labels. Give label_mode='categorical', and a loss for one-hot rows.")

    def finish(targets: np.ndarray) -> np.ndarray:
        return targets.argmax(1).astype(np.int32) if sparse else targets

    def encode(part: str, labels: np.ndarray) -> np.ndarray:
        return finish(task.batch_targets(labels, splits[part].labels))

    val_digests = job.data.splits["val"].digests if "val" in job.data.splits else ()
    # Images that were left out may be copies of training images, so they count as those.
    sketch = Sketch.of_images(set(opened.splits["train"].digests) - set(val_digests), val_digests)
    names = ClassNames(job.plan.model.interface.replace(trained_on=(sketch,)))
    originals, in_batches = (
        opened.with_recorded_split({part: split.names.tolist() for part, split in each.splits.items()}, each.left_out)
        for each in (job.data, batched.data)
    )
    shared = {
        part: (names, replace(originals, splits={"train": split}), cache) for part, split in in_batches.splits.items()
    }
    val, test = (
        EvaluationBatches(splits[part], partial(encode, part), plan.recipe.batch_size, *shared[part])
        if part in splits
        else None
        for part in ("val", "test")
    )
    counts = {part: len(splits[part]) for part in PARTS if part in splits}
    note(f"Data: {', '.join(f'{count} {part}' for part, count in counts.items())}; {plan.preprocessing.describe()}")
    train = TrainingBatches(Loader(splits["train"], task.targets, plan), finish, *shared["train"])
    return Splits(train, val, test, names, counts, job, originals)


def _without_unsure(job: Job) -> Job:
    """Keras's own loss would train on the value that stands for an unsure label, such as -1."""
    splits = job.data.splits
    sure = {part: split.take(np.array([not row.unsure for row in split.labels])) for part, split in splits.items()}
    if not (lost := sum(map(len, splits.values())) - sum(map(len, sure.values()))):
        return job
    unsure = f"an unsure label ({splits['train'].target_type.unknown})"
    loss = "kr.MaskedBinaryCrossentropy()" if isinstance(job.task, ImageLabels) else "a loss that passes over it"
    advice = f"To use their other labels, give label_mode='masked' and compile with {loss}."
    if not len(sure["train"]):
        raise UserError(f"Every training image has {unsure}, which Keras's loss would train on. {advice}")
    note(f"{lost} images have {unsure}, and are left out of the batches. {advice}")
    return make_job(job.weights, job.data.with_splits(**sure), job.settings)
