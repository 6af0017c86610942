"""Score one model or an ensemble on labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_resnet.config.data import DataOptions
from keras_resnet.config.stored import Precision
from keras_resnet.console import note, tracked
from keras_resnet.data.batches import TrainingBatches
from keras_resnet.data.cache import with_signatures
from keras_resnet.data.copies import SIGNATURE, read_with_signature
from keras_resnet.data.dataset import Dataset, Split, model_labels
from keras_resnet.data.decoding import ImageSource
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.data.splitting import with_groups
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.inference.fitted import fitted_among, is_data_of, without_related_tests
from keras_resnet.inference.keras_runtime import KerasRuntime, MultiScale, TenCrops
from keras_resnet.inference.load import ModelLike, load
from keras_resnet.inference.own_model import with_classes_of
from keras_resnet.inference.predictions import NOT_FINITE
from keras_resnet.inference.predictor import Predictor
from keras_resnet.inference.runtimes import OK
from keras_resnet.left_out import describe_left_out
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.tasks import ImageLabels, ImageLevel, require, task_of, task_of_ensemble


class OnlyFittedImages(UserError):
    """No image is left that could give an honest score."""


@dataclass(frozen=True)
class Answered:
    """The images that can be scored, with related ones in groups, and what each model says of them."""

    split: Split
    answers: list[np.ndarray]
    # For each model, a mask of those that it was fitted on, or None where that can't be known.
    fitted: list[np.ndarray | None]
    # The keys of a result that say which images these are.
    summary: dict[str, Any]


@own_random_state()
def evaluate(
    models: ModelLike | Sequence[ModelLike],
    data: DataLike,
    *,
    crops: int = 1,
    multi_scale: bool = False,
    precision: Precision | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score the test split, else the validation split, else all images. Several models are averaged.

    Images that a model was fitted on are left out, and counted under "fitted_left_out".

    `precision` is as for `load`.
    `options` say how DATA is read, as for `train`: `label_columns`, `image_column`, `class_level` and so on.
    """
    if crops not in (1, 10) or (crops == 10 and multi_scale):
        raise UserError("Choose one of: 1 crop, 10 crops, or multi-scale.")
    listed = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    predictors = [load(model, precision=precision) for model in listed]
    ensemble, several_views = len(predictors) > 1, crops == 10 or multi_scale
    for each in predictors if ensemble else ():
        require(each.task, ImageLevel, "An ensemble")
    if several_views:
        predictors = [_on_several_views(each, multi_scale) for each in predictors]
    dataset, predictors = open_for(predictors, data, options)
    task = task_of_ensemble([each.task for each in predictors])
    # A class that the model lacks is refused before any image is read.
    model_labels(dataset, scored_split(dataset)[1], task.class_names)
    result = {"task": task.name, "models": len(predictors), "ensemble": ensemble}
    try:
        found = answer_unseen(predictors, dataset, data)
    except OnlyFittedImages:
        run = predictors[0].run
        if ensemble or several_views or not (run and run.metrics.get("out_of_fold") and is_data_of(run, dataset)):
            raise
        # A head that was fitted on all of this very data has scored each image without that image's help.
        result |= {"split": "val", "out_of_fold": True, "left_out": dataset.left_out}
        return run.metrics["val"] | result | {"trained_on": 0, "fitted_left_out": 0}
    answers = found.answers[0]
    if ensemble:
        # The members may list their classes in other orders.
        orders = [require(each.task, ImageLevel, "An ensemble").columns_of(task.class_names) for each in predictors]
        answers = np.mean([rows[:, order] for rows, order in zip(found.answers, orders, strict=True)], axis=0)
    targets = task.targets(model_labels(dataset, found.split, task.class_names))
    known = [mask for mask in found.fitted if mask is not None]
    trained_on = int(np.any(known, axis=0).sum()) if len(known) == len(predictors) else None
    return task.score(answers, targets, found.split.groups) | result | found.summary | {"trained_on": trained_on}


def open_for(predictors: list[Predictor], data: DataLike, options: dict[str, Any]) -> tuple[Dataset, list[Predictor]]:
    """The data, read as the models' run read its own, and the models, with its classes where they have none."""
    usual = next((each.run.record.data.options for each in predictors if each.run), None)
    known = list(dict.fromkeys(name for each in predictors for name in each.class_names))
    dataset = open_data(data, DataOptions.of(options), known, usual, predictors[0].task.name)
    for run in (each.run for each in predictors if each.run):
        dataset = without_related_tests(dataset, run)
    predictors = [with_classes_of(each, dataset) for each in predictors]
    if len(tasks := sorted({each.task.name for each in predictors})) > 1:
        raise UserError(f"The models need the same task, but have {' and '.join(tasks)}.")
    # Data of another task is refused for that, and not for its classes.
    task_of(predictors[0].interface.replace(class_names=dataset.class_names)).targets(scored_split(dataset)[1].labels)
    return dataset, predictors


def scored_split(dataset: Dataset) -> tuple[str, Split]:
    for part in ("test", "val"):
        if part in dataset.splits:
            return part, dataset.splits[part]
    return "all", next(iter(dataset.splits.values()))


def answer_unseen(predictors: Sequence[Predictor], dataset: Dataset, data: DataLike) -> Answered:
    """Leave out what any model was fitted on, unless `data` is `kr.dataset(...).train`, which asks for just that."""
    part, listed = scored_split(dataset)
    split, answers, unreadable = _answer_all(predictors, listed)
    left_out = dataset.left_out | unreadable
    for line in [*dataset.notes, *describe_left_out(left_out)]:
        note(line)
    if not len(split):
        raise UserError(f"No image of {dataset.source} could be decoded.")
    fitted = [fitted_among(split, each.run, each.interface.trained_on) for each in predictors]
    kept = np.ones(len(split), bool)
    for mask in fitted:
        if mask is not None and not isinstance(data, TrainingBatches):
            kept &= ~mask
    subject = f"{'One of the models' if predictors[1:] else 'The model'} was fitted on"
    if not kept.any():
        raise OnlyFittedImages(
            f"{subject} each of these {len(kept)} images of {dataset.source}, so any score would be too high. "
            "Give other images, or train with --val-fraction to keep some out. "
            "To score training images on purpose, give kr.dataset(DATA).train in Python."
        )
    if not kept.all():
        note(f"{subject} this data, so only the other {kept.sum()} of its {len(kept)} images are scored.")
    return Answered(
        with_groups(replace(dataset, splits={"train": split.take(kept)})).splits["train"],
        [each[kept] for each in answers],
        [None if mask is None else mask[kept] for mask in fitted],
        {"split": part, "left_out": left_out, "fitted_left_out": int((~kept).sum())},
    )


def _answer_all(predictors: Sequence[Predictor], split: Split) -> tuple[Split, list[np.ndarray], dict[str, str]]:
    """The images that can be read, with their signatures; each model's answers; and why the others can't be."""
    in_memory, signatures = isinstance(split.store, np.ndarray), np.zeros(len(split.store), SIGNATURE)

    def keep_signature(index: int) -> ImageSource:
        """One decoding serves the signature and the first model."""
        source = split.source(index)
        pixels, signatures[split.rows[index]] = read_with_signature(source)
        return pixels if predictors[0].preprocessing.jpeg_dct == "accurate" else source

    answers, unreadable = [dict[int, Any]() for _ in predictors], dict[int, str]()
    for predictor, own in zip(predictors, answers, strict=True):
        read = keep_signature if own is answers[0] and not in_memory else split.source
        for index, row in enumerate(tracked("Evaluating", predictor.stream(read, range(len(split))), len(split))):
            if isinstance(row, UnreadableImage):
                unreadable[index] = str(row)
            elif not row[OK]:
                raise UserError(f"{split.names[index]}: {NOT_FINITE}.")
            else:
                own[index] = row[predictor.task.output]
    usable = [index for index in range(len(split)) if index not in unreadable]
    split = with_signatures(split) if in_memory else replace(split, store_signatures=signatures)
    collected = [predictors[0].task.collect([own[index] for index in usable]) for own in answers]
    return split.take(usable), collected, {split.names[index]: reason for index, reason in unreadable.items()}


def _on_several_views(predictor: Predictor, multi_scale: bool) -> Predictor:
    flag, runtime = ("--multi-scale", MultiScale) if multi_scale else ("--crops", TenCrops)
    # A crop, a mirror or another scale keeps labels true, but not boxes or numbers.
    require(predictor.task, ImageLabels, flag)
    if not isinstance(predictor.runtime, KerasRuntime):
        raise UserError(f"{flag} needs a run or pretrained weights: an export has one crop built in.")
    return Predictor(runtime(predictor.runtime), predictor.interface, predictor.run, predictor.own)
