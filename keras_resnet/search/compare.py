"""Score several finished models on the same images, and say which differences are more than chance."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from keras_resnet.config.arguments import DataArguments
from keras_resnet.config.data import DataOptions
from keras_resnet.console import note
from keras_resnet.data.class_names import model_positions
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.decoded import signed
from keras_resnet.data.labels import classes_in, only, renumbered, unsure_classes_in
from keras_resnet.data.sources import DataLike, open_data
from keras_resnet.data.splitting import with_groups
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Classifier, KerasClassifier
from keras_resnet.inference.evaluate import scored_split
from keras_resnet.inference.load import ModelLike, load
from keras_resnet.inference.own_model import with_classes_of
from keras_resnet.inference.unseen import to_score, trained_on
from keras_resnet.left_out import describe_left_out
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.search import comparison
from keras_resnet.serving.latency import median_ms, serving_latency_ms
from keras_resnet.tasks import Classify, MultiLabel, Task


@dataclass(frozen=True)
class _Entrant:
    classifier: Classifier
    # The model's column for each class of the data that it has.
    columns: dict[int, int]
    probabilities: np.ndarray

    def scored(self, split: Split, classes: set[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The images that can be scored with only these classes of the data, their probabilities and their targets."""
        task = self.classifier.task
        # Where classes don't compete, an image's other labels or boxes can still be scored.
        rows = np.array([classes.issuperset(row) or not isinstance(task, Classify) for row in split.labels])
        labels = renumbered(only(split.labels[rows], classes), self.columns)
        return rows, self.probabilities[rows], task.targets(labels)

    def on_shared(self, split: Split, classes: set[int]) -> tuple[Task, np.ndarray, np.ndarray, np.ndarray]:
        """The task, probabilities, targets and groups."""
        task, (rows, answers, targets) = self.classifier.task, self.scored(split, classes)
        if isinstance(task, MultiLabel):
            columns = [self.columns[n] for n in sorted(classes)]
            task, answers, targets = task.limited_to(columns), answers[:, columns], targets[:, columns]
        return task, answers, targets, split.groups[rows]


@own_random_state()
def compare(
    models: Sequence[ModelLike],
    data: DataLike,
    *,
    names: Sequence[str] | None = None,
    metric: str | None = None,
    **options: Unpack[DataArguments],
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
    classifiers = [load(model) for model in models]
    names = names or [_name(model, number) for number, model in enumerate(models, 1)]
    usual = next((each.run.record.data.options for each in classifiers if each.run), None)
    known = list(dict.fromkeys(name for each in classifiers for name in each.class_names))
    dataset = open_data(data, DataOptions.of(options), known, usual, task=classifiers[0].task.name)
    classifiers = [with_classes_of(each, dataset) for each in classifiers]
    if len(tasks := sorted({each.task.name for each in classifiers})) > 1:
        raise UserError(f"Models need the same task to be compared, but these have {' and '.join(tasks)}.")
    part, split, left_out = _readable(dataset)
    trained = [trained_on(each, split, split.signatures) for each in classifiers]
    unseen = to_score(trained, len(split), data, dataset.source)
    split = split.take(unseen)

    present = classes_in(split.labels) | unsure_classes_in(split.labels)
    columns = [model_positions(dataset, present, each.class_names) for each in classifiers]
    for name, own in zip(names, columns, strict=True):
        if not own:
            raise UserError(f"{name} has none of the classes of {dataset.source}.")
    if not (shared := present.intersection(*columns)):
        raise UserError(f"No class of {dataset.source} is known to all these models, so they can't be compared.")
    # Refuses data of another task before any model runs.
    type(classifiers[0].task)(dataset.class_names).targets(split.labels)
    ranking = classifiers[0].task.ranking_metric(metric and metric.strip().lower(), only(split.labels, shared))
    entrants = [
        _Entrant(each, own, each.predict_all(split, "Evaluating"))
        for each, own in zip(classifiers, columns, strict=True)
    ]

    rows, evidence, hits = list[dict[str, Any]](), list[comparison.Evidence](), list[np.ndarray]()
    for name, entrant, seen in zip(names, entrants, trained, strict=True):
        scored, probabilities, targets = entrant.scored(split, set(entrant.columns))
        task, answers, truth, groups = entrant.on_shared(split, shared)
        evidence.append({len(truth): [comparison.resample(task, ranking, answers, truth, groups)]})
        hits += [task.hits(answers, truth)] if isinstance(task, Classify) else []
        rows.append(
            {"model": name, **entrant.classifier.task.score(probabilities, targets, split.groups[scored])}
            | {"missing_classes": [dataset.class_names[label] for label in sorted(present - set(entrant.columns))]}
            | {"shared": {key: task.measure(answers, truth, key) for key in task.metrics}}
            | {"trained_on": None if seen is None else int(seen[unseen][scored].sum())}
            | {"latency_ms": round(_latency_ms(entrant.classifier), 3)}
        )
    best = max(range(len(rows)), key=lambda index: rows[index]["shared"][ranking])
    for index, row in enumerate(rows):
        test = comparison.paired_test(evidence[best], evidence[index], len(rows) - 1)
        # Two-sided, since either model might have come out best.
        found = {"difference": test["difference"], "p_value": min(1.0, 2 * test["p_value"]), "tied": test["tied"]}
        if hits:
            found["only_best_right"], found["only_this_right"] = comparison.only_right(hits[best], hits[index])
        row["against_best"] = None if index == best else found
    counts = {"count": len(split), "shared_count": test["images"], "shared_groups": test["groups"]}
    result = {"models": rows, "best": names[best], "task": tasks[0], "metric": ranking, "split": part}
    return result | counts | {"left_out": left_out, "fitted_left_out": int((~unseen).sum())}


def _name(model: ModelLike, number: int) -> str:
    source = model.run if isinstance(model, Classifier) else model
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"model {number}"


def _readable(dataset: Dataset) -> tuple[str, Split, dict[str, str]]:
    part, listed = scored_split(dataset)
    split = signed(listed)
    left_out = dataset.left_out | dict.fromkeys(sorted(set(listed.names) - set(split.names)), "it can't be decoded")
    for line in [*dataset.notes, *describe_left_out(left_out)]:
        note(line)
    if not len(split):
        raise UserError(f"No image of {dataset.source} could be decoded.")
    return part, with_groups(replace(dataset, splits={part: split})).splits[part], left_out


def _latency_ms(classifier: Classifier) -> float:
    """One image on the CPU: a Keras model as it would be served, and an export in its own runtime."""
    if isinstance(classifier, KerasClassifier) and classifier.precision == "float32":
        return serving_latency_ms(classifier.model, classifier.preprocessing.shape)
    views = [np.zeros(classifier.preprocessing.shape, np.uint8)]
    return median_ms(lambda: classifier.probabilities(views))
