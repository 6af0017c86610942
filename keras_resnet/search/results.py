"""The table of trials."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_resnet.config.search import HALVING_ROUNDS, SearchSettings, TrialResult
from keras_resnet.search.space import Point
from keras_resnet.search.store import SearchStore, TrialSpec
from keras_resnet.tasks import Task
from keras_resnet.tasks.metrics import wilson_interval

Row = dict[str, Any]


def headline(task: Task, scores: dict[str, Any]) -> dict[str, Any]:
    """Of a split's scores, those that a search shows: the task's metrics with their intervals, and the baseline."""
    shown = {key: scores.get(key) for metric in task.metrics for key in (metric, f"{metric}_interval")}
    return shown | {key: scores[key] for key in ("majority", "majority_class", "groups") if key in scores}


def ruled_out(point: Point, settings: SearchSettings, store: SearchStore) -> str | None:
    cost = store.cost(point)
    if cost and settings.max_params and (cost.parameters or 0) > settings.max_params:
        return f"{cost.parameters:,} parameters are over --max-params"
    if cost and settings.max_latency_ms and (cost.latency_ms or 0) > settings.max_latency_ms:
        return f"{cost.latency_ms:.2f} ms is over --max-latency-ms"
    return None


def furthest_results(name: str, settings: SearchSettings, store: SearchStore) -> tuple[int, list[TrialResult]]:
    """How far a point got, in percent, and its results there, one per seed."""
    for percent, _ in reversed(HALVING_ROUNDS):
        found = (store.result(TrialSpec(name, repeat, percent)) for repeat in range(settings.repeats))
        if results := [result for result in found if result]:
            return percent, results
    return 0, []


def point_row(point: Point, settings: SearchSettings, store: SearchStore, key: str) -> Row:
    """`key` names the score that ranks, such as "val_top1"."""
    cost = store.cost(point)
    percent, results = furthest_results(point.name, settings, store)
    row: Row = {"name": point.name, **point.values, "pretrained": point.pretrained, key: None}
    row |= cost.model_dump(include={"parameters", "multiply_adds", "latency_ms"}) if cost else {}
    if failure := next((each.failure for each in (cost, *results) if each and each.failure), None):
        return row | {"status": "failed", "cause": failure}
    if reason := ruled_out(point, settings, store):
        return row | {"status": "ruled_out", "cause": reason}
    if not results:
        return row | {"status": "out_of_time" if store.run_folder(TrialSpec(point.name)).exists() else "not_tried"}
    intervals = [each.val_interval or wilson_interval(each.val_score, len(each.hits)) for each in results]
    losses = [each.val_loss for each in results if each.val_loss is not None]
    for name, first in results[0].scores.items():
        by_seed = [each.scores.get(name, first) for each in results]
        row[f"val_{name}"] = first if isinstance(first, str | int) else np.mean(by_seed, 0).tolist()
    return row | {
        "status": "completed" if percent == 100 else "stopped",
        "percent_trained": percent,
        key: float(np.mean([each.val_score for each in results])),
        f"{key}_interval": np.mean(intervals, 0).tolist(),
        f"{key}_by_seed": [each.val_score for each in results],
        "val_images": min(max(each.resampled, default=len(each.hits)) for each in results),
        "out_of_fold": all(each.out_of_fold for each in results),
        "val_loss": float(np.mean(losses)) if losses else None,
        "steps": sum(each.steps for each in results),
        "train_seconds": round(sum(each.train_seconds for each in results), 2),
    }


def ranked(rows: Sequence[Row], key: str) -> list[Row]:
    """Those with a score. Trials that trained longer, then those with more seeds, rank first, as more reliable."""
    return sorted(
        (row for row in rows if row[key] is not None),
        key=lambda row: (-row["percent_trained"], -len(row[f"{key}_by_seed"]), -row[key], row["val_loss"] or 0),
    )
