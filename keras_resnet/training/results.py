"""Score a trained network, and write what its run folder keeps."""

from functools import partial
from typing import Any

import keras
import numpy as np

from keras_resnet.config.stored import RunRecord
from keras_resnet.console import working
from keras_resnet.data.copies import TrainingImages
from keras_resnet.data.dataset import Split
from keras_resnet.errors import Diverged
from keras_resnet.files import replacing
from keras_resnet.inference.classifier import Classifier
from keras_resnet.inference.explain import grad_cam
from keras_resnet.inference.familiarity import REFERENCE_IMAGES, Familiarity
from keras_resnet.inference.features import pooled_features
from keras_resnet.models.cost import total
from keras_resnet.models.record import set_record
from keras_resnet.runs import HEAD_IMAGES_FILE, MODEL_FILE, SEARCH_FILE, WINNER
from keras_resnet.tasks import Classify, ImageLevel, Task, task_of
from keras_resnet.training.checkpoint import DIVERGED
from keras_resnet.training.sketches import sketches_of
from keras_resnet.training.suspects import has_memorised
from keras_resnet.training.trainer import Trainer

SHOWN_MISTAKES, SHOWN_SUSPECTS = 12, 40


def score(
    trainer: Trainer, record: RunRecord, parts: tuple[str, ...], seconds: float
) -> tuple[RunRecord, dict[str, np.ndarray]]:
    """The finished record, with thresholds from validation and the named splits' scores, and their probabilities."""
    probabilities = {part: trainer.final_probabilities(part) for part in parts if part in trainer.splits}
    targets = {part: trainer.task.targets(trainer.scored[part].labels) for part in probabilities}
    if not all(each.dtype == object or np.isfinite(each).all() for each in probabilities.values()):
        raise Diverged(DIVERGED.format(step=record.settings.recipe.steps))
    if "val" in probabilities:
        record = record.replace(**trainer.task.calibrated(probabilities["val"], targets["val"]))
    task = trainer.task = task_of(record)
    metrics: dict[str, Any] = {"metric": trainer.job.metric}
    for part, each in probabilities.items():
        scored = each, targets[part], trainer.scored[part].groups
        metrics[part] = (task.for_validation(*scored) if part == "val" else task).score(*scored)
        metrics |= {f"{part}_{key}": metrics[part][key] for key in task.metrics}
    metrics |= {} if trainer.out_of_fold is None else {"out_of_fold": True}
    cost = total(trainer.model)
    metrics |= {"parameters": cost.parameters, "multiply_adds": cost.multiply_adds, "train_seconds": round(seconds, 2)}
    trained_on = sketches_of(trainer.job, out_of_fold=trainer.out_of_fold is not None)
    return record.replace(status="finished", metrics=metrics, trained_on=trained_on), probabilities


@working("Saving the model")
def save_model(trainer: Trainer, record: RunRecord) -> None:
    if trainer.out_of_fold is not None:
        val = trainer.splits["val"]
        with replacing(trainer.folder / HEAD_IMAGES_FILE) as scratch:
            TrainingImages(val.signatures, frozenset(val.groups)).write(scratch)
    set_record(trainer.model, record.model_record)
    with replacing(trainer.folder / MODEL_FILE) as scratch:
        trainer.model.save(scratch)


def save_familiarity(trainer: Trainer) -> None:
    """Keep a summary of the images' features, against which `predict` holds new ones."""
    if not isinstance(trainer.task, Classify):
        return
    if probe := trainer.probe:
        rows = np.random.default_rng(0).permutation(len(probe.images))[:REFERENCE_IMAGES]
        familiarity = Familiarity.fit(probe.features[rows], probe.units[rows], np.ones(len(rows), bool))
    else:
        bfloat16 = trainer.runtime.precision == "mixed_bfloat16"
        features_of = partial(pooled_features, trainer.model, trainer.job.record, bfloat16=bfloat16)
        familiarity = Familiarity.of_splits(trainer.splits, features_of)
    if familiarity:
        familiarity.write(trainer.folder)


@working("Writing the report")
def write_report(trainer: Trainer, record: RunRecord, probabilities: dict[str, np.ndarray]) -> None:
    from keras_resnet.reports.run_report import Picture, write_run_report

    task, part = trainer.task, next((part for part in ("test", "val") if part in probabilities), None)
    values: dict[str, Any] = {"task": task, "part": part}
    values["won_search"] = trainer.folder.name == WINNER and trainer.folder.with_name(SEARCH_FILE).is_file()
    if part:
        values |= scored_values(task, trainer.classifier, trainer.model, trainer.scored[part], probabilities[part])
    values["suspects"] = None
    if (
        isinstance(task, ImageLevel)
        and trainer.held_out
        and not has_memorised(record.settings.weights, trainer.held_out[0])
    ):
        images, logits = trainer.held_out
        values["suspects"] = [
            (each, Picture(images.names[each.index], trainer.classifier.view(images.image(each.index))))
            for each in task.suspects(logits, task.targets(images.labels))[:SHOWN_SUSPECTS]
        ]
    write_run_report(trainer.folder, record, trainer.log.rows, **values)


def scored_values(
    task: Task, classifier: Classifier, model: keras.Model, split: Split, probabilities: np.ndarray
) -> dict[str, Any]:
    """What a report shows of one split beside its scores."""
    from keras_resnet.reports.run_report import Picture

    scored, shown = (probabilities, task.targets(split.labels)), []
    values = task.report_values(*scored, split)
    if not isinstance(task, ImageLevel):
        return values
    if mistakes := task.mistakes(*scored, SHOWN_MISTAKES):
        views = np.stack([classifier.view(split.image(each.index)) for each in mistakes])
        heats = grad_cam(model, views, np.array([each.column for each in mistakes]))
        shown = [
            (each, Picture(split.names[each.index], view, heat))
            for each, view, heat in zip(mistakes, views, heats, strict=True)
        ]
    return values | {"mistakes": shown}
