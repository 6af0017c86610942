"""Score one model or an ensemble on labelled images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from keras_resnet.config.arguments import DataArguments
from keras_resnet.config.data import DataOptions
from keras_resnet.config.stored import Precision
from keras_resnet.console import note, progress
from keras_resnet.data.class_names import model_labels
from keras_resnet.data.copies import SIGNATURE, read_signed
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.decoded import signed
from keras_resnet.data.decoding import ImageSource
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.data.splitting import with_groups
from keras_resnet.errors import UnreadableImage, UserError
from keras_resnet.inference.classifier import Classifier
from keras_resnet.inference.load import ModelLike, load
from keras_resnet.inference.multi_view import MultiScale, TenCrops
from keras_resnet.inference.own_model import with_classes_of
from keras_resnet.inference.predict import NOT_FINITE, is_finite
from keras_resnet.inference.unseen import OnlyTrainingImages, to_score, trained_on
from keras_resnet.left_out import describe_left_out
from keras_resnet.runs import Run
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import ImageLevel, require, task_of_ensemble


@own_random_state()
def evaluate(
    models: ModelLike | Sequence[ModelLike],
    data: DataLike,
    *,
    crops: int = 1,
    multi_scale: bool = False,
    precision: Precision | None = None,
    **options: Unpack[DataArguments],
) -> dict[str, Any]:
    """Score the test split, else the validation split, else all images. Several models are averaged.

    Images that a model was fitted on are left out, and counted under "fitted_left_out".

    `precision` is as for `load`.
    `options` say how DATA is read, as for `train`: `label_columns`, `image_column`, `class_level` and so on.
    """
    if crops not in (1, 10) or (crops == 10 and multi_scale):
        raise UserError("Choose one of: 1 crop, 10 crops, or multi-scale.")
    listed = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    classifiers = [load(model, precision=precision) for model in listed]
    # These are refused before any data is read.
    for each in classifiers:
        if classifiers[1:]:
            require(each.task, ImageLevel, "An ensemble")
        if crops == 10 or multi_scale:
            require(each.task, ImageLevel, "--multi-scale" if multi_scale else "--crops")
    runs = [each.run for each in classifiers]
    usual = runs[0].record.data.options if runs[0] else None
    dataset = open_data(data, DataOptions.of(options), classifiers[0].class_names, usual, classifiers[0].task.name)
    classifiers = [with_classes_of(each, dataset) for each in classifiers]
    if crops == 10 or multi_scale:
        classifiers = [(MultiScale if multi_scale else TenCrops)(each) for each in classifiers]
    task = task_of_ensemble([each.task for each in classifiers])
    names, (part, split) = task.class_names, scored_split(dataset)
    # Data of another task is refused for that, and not for its classes.
    type(task)(dataset.class_names).targets(split.labels)
    targets = task.targets(model_labels(dataset, split, names))

    summed, usable = dict[int, Any](), np.ones(len(split), bool)
    left_out = dict(dataset.left_out)
    signatures = np.zeros(len(split), SIGNATURE)
    in_memory = isinstance(split.store, np.ndarray)
    with progress("Evaluating", len(split) * len(classifiers)) as bar:
        for classifier in classifiers:
            order = classifier.task.columns_of(names) if isinstance(classifier.task, ImageLevel) else None
            signs = not in_memory and classifier is classifiers[0]
            read = partial(_signing, split, signatures, classifier) if signs else split.source
            for index, row in enumerate(classifier.stream(read, range(len(split)))):
                if isinstance(row, UnreadableImage):
                    usable[index], left_out[split.names[index]] = False, str(row)
                elif not is_finite(row):
                    raise UserError(f"{split.names[index]}: {NOT_FINITE}.")
                else:
                    # An ensemble's members may list their classes in other orders.
                    summed[index] = row if classifier is classifiers[0] else summed.get(index, 0) + row[order]
                bar.update()
    for line in [*dataset.notes, *describe_left_out(left_out)]:
        note(line)
    if not usable.any():
        raise UserError(f"No image of {dataset.source} could be decoded.")
    if in_memory:
        signatures = signed(split).signatures
    trained = [trained_on(each, split.take(usable), signatures[usable]) for each in classifiers]
    result = {"task": task.name, "left_out": left_out, "models": len(classifiers), "ensemble": len(classifiers) > 1}
    try:
        scored = to_score(trained, int(usable.sum()), data, dataset.source)
    except OnlyTrainingImages:
        if len(runs) > 1 or crops == 10 or multi_scale or not (scores := _out_of_fold(runs[0], dataset)):
            raise
        return scores | result | {"split": "val", "out_of_fold": True, "trained_on": 0, "fitted_left_out": 0}
    rows = np.flatnonzero(usable)[scored]
    answers = task.collect([summed[index] for index in rows.tolist()])
    # Related images count as one in the intervals.
    by_store_row = np.zeros(len(split.store), SIGNATURE)
    by_store_row[split.rows] = signatures
    found = replace(split, store_signatures=by_store_row).take(rows)
    groups = with_groups(replace(dataset, splits={"train": found})).splits["train"].groups
    scores = task.score(answers / len(classifiers) if classifiers[1:] else answers, targets[rows], groups)
    known = [each[scored] for each in trained if each is not None]
    count = int(np.any(known, axis=0).sum()) if len(known) == len(trained) else None
    return scores | result | {"split": part, "trained_on": count, "fitted_left_out": int((~scored).sum())}


def _out_of_fold(run: Run | None, dataset: Dataset) -> dict[str, Any] | None:
    """A head that was fitted on all of this very data has scored each image without that image's help."""
    if not run or not run.metrics.get("out_of_fold"):
        return None
    same = dataset.with_recorded_split(run.split).record().fingerprint == run.record.data.fingerprint
    return run.metrics["val"] if same else None


def _signing(split: Split, signatures: np.ndarray, classifier: Classifier, index: int) -> ImageSource:
    """Keep an image's signature, and pass on the pixels that were decoded for it."""
    source = split.source(index)
    pixels, signatures[index] = read_signed(source)
    return pixels if classifier.preprocessing.jpeg_dct == "accurate" else source


def scored_split(dataset: Dataset) -> tuple[str, Split]:
    for part in ("test", "val"):
        if part in dataset.splits:
            return part, dataset.splits[part]
    return "all", next(iter(dataset.splits.values()))
