"""Score several finished models on the same images, and say which differences are more than chance."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_resnet.data.dataset import Split, model_positions
from keras_resnet.data.sources import DataLike
from keras_resnet.data.targets import classes_in, only, renumbered, unsure_classes_in
from keras_resnet.errors import UserError
from keras_resnet.inference.evaluate import answer_unseen, open_for
from keras_resnet.inference.keras_runtime import KerasRuntime
from keras_resnet.inference.load import ModelLike, load
from keras_resnet.inference.predictor import Predictor
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.search import ranking
from keras_resnet.serving.latency import median_ms, serving_latency_ms
from keras_resnet.tasks import Classify, MultiLabel, Task


@own_random_state()
def compare(
    models: Sequence[ModelLike],
    data: DataLike,
    *,
    names: Sequence[str] | None = None,
    metric: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score each model as `evaluate` does, time it, and test it against the best. "models" keeps their order.

    A model that lacks some of the data's classes is scored on the rest, and names them under "missing_classes".
    The best is chosen, and the others are tested against it, on the classes that all have.
    `names` stand for the models in the result. By default those are their paths.
    `metric` is the score that ranks, as for `train`.
    """
    if not isinstance(models, Sequence) or isinstance(models, str) or len(models) < 2:
        raise UserError("Give two or more models to compare. `evaluate` scores one.")
    if names and len(names) != len(models):
        raise UserError(f"There are {len(names)} names for {len(models)} models.")
    names = names or [_name(model, number) for number, model in enumerate(models, 1)]
    dataset, predictors = open_for([load(model) for model in models], data, options)
    found = answer_unseen(predictors, dataset, data)
    split, present = found.split, classes_in(found.split.labels) | unsure_classes_in(found.split.labels)
    # Each model's column for each class of the data that it has.
    columns = [model_positions(dataset, present, each.class_names) for each in predictors]
    if not all(columns):
        raise UserError(f"{names[columns.index({})]} has none of the classes of {dataset.source}.")
    if not (shared := sorted(present.intersection(*columns))):
        raise UserError(f"No class of {dataset.source} is known to all these models, so they can't be compared.")
    key = predictors[0].task.ranking_metric(metric and metric.strip().lower(), only(split.labels, shared))

    rows, evidence, hits = list[dict[str, Any]](), list[ranking.Evidence](), list[np.ndarray]()
    for predictor, own, answers, fitted in zip(predictors, columns, found.answers, found.fitted, strict=True):
        task = predictor.task
        scored, targets = _targets(task, split, own)
        row = task.score(answers[scored], targets, split.groups[scored])
        row["missing_classes"] = [dataset.class_names[label] for label in sorted(present - set(own))]
        row["trained_on"] = None if fitted is None else int(fitted[scored].sum())
        row["latency_ms"] = round(_latency_ms(predictor), 3)
        scored, targets = _targets(task, split, {label: own[label] for label in shared})
        answers, kept = answers[scored], [own[label] for label in shared]
        if isinstance(task, MultiLabel):
            task, answers, targets = task.limited_to(kept), answers[:, kept], targets[:, kept]
        rows.append(row | {"shared": {each: task.measure(answers, targets, each) for each in task.metrics}})
        evidence.append({len(targets): [ranking.resample(task, key, answers, targets, split.groups[scored])]})
        hits += [task.hits(answers, targets)] if isinstance(task, Classify) else []

    best = int(np.argmax([task.metrics[key].sign * row["shared"][key] for row in rows]))
    for index, name in enumerate(names):
        test = ranking.paired_test(evidence[best], evidence[index], len(rows) - 1)
        # Two-sided, since either model might have come out best.
        verdict = {"difference": test["difference"], "p_value": min(1.0, 2 * test["p_value"]), "tied": test["tied"]}
        if hits:
            verdict["only_best_right"], verdict["only_this_right"] = ranking.only_right(hits[best], hits[index])
        rows[index] = {"model": name, **rows[index], "against_best": None if index == best else verdict}
    counts = {"count": len(split), "shared_count": test["images"], "shared_groups": test["groups"]}
    return {"models": rows, "best": names[best], "task": task.name, "metric": key} | counts | found.summary


def _targets(task: Task, split: Split, columns: dict[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the images that can be scored with only these classes of the data, and their targets."""
    # Where classes don't compete, an image's other labels, numbers or boxes can still be scored.
    scored = np.array([not isinstance(task, Classify) or set(row.present) <= columns.keys() for row in split.labels])
    return scored, task.targets(renumbered(split.labels[scored], columns))


def _name(model: ModelLike, number: int) -> str:
    source = model.run if isinstance(model, Predictor) else model
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"model {number}"


def _latency_ms(predictor: Predictor) -> float:
    """One image on the CPU: a Keras model as it would be served, and an export in its own runtime."""
    if isinstance(predictor.runtime, KerasRuntime) and predictor.precision == "float32":
        return serving_latency_ms(predictor.model, predictor.preprocessing.shape)
    network, views = predictor.runtime.network(1), [np.zeros(predictor.preprocessing.shape, np.uint8)]
    return median_ms(lambda: network(views))
