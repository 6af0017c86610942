"""The table of trials, and the choice of a winner."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from keras_resnet.config.search import Outcome, SearchSettings
from keras_resnet.errors import UserError
from keras_resnet.inference.scores import interval
from keras_resnet.search.ledger import Ledger, Task
from keras_resnet.search.space import Point
from keras_resnet.search.strategy import RUNGS, ruled_out

Row = dict[str, Any]


def _outcomes(name: str, settings: SearchSettings, ledger: Ledger) -> tuple[int, list[Outcome]]:
    """How far a point got, in percent, and its outcomes there, one per seed."""
    for percent, _ in reversed(RUNGS):
        found = (ledger.outcome(Task(name, repeat, percent)) for repeat in range(settings.repeats))
        if outcomes := [outcome for outcome in found if outcome]:
            return percent, outcomes
    return 0, []


def point_row(point: Point, settings: SearchSettings, ledger: Ledger) -> Row:
    cost = ledger.cost(point)
    percent, outcomes = _outcomes(point.name, settings, ledger)
    row: Row = {"name": point.name, **point.values, "pretrained": point.pretrained, "val_top1": None}
    row |= cost.model_dump(include={"parameters", "multiply_adds", "latency_ms"}) if cost else {}
    if failure := next((each.failure for each in (cost, *outcomes) if each and each.failure), None):
        return row | {"status": "failed", "cause": failure}
    if reason := ruled_out(point, settings, ledger):
        return row | {"status": "ruled_out", "cause": reason}
    if not outcomes:
        return row | {"status": "out_of_time" if ledger.run_folder(Task(point.name)).exists() else "not_tried"}
    top1, images = float(np.mean([each.val_top1 for each in outcomes])), len(outcomes[0].hits)
    return row | {
        "status": "completed" if percent == 100 else "stopped",
        "percent_trained": percent,
        "val_top1": top1,
        "val_top1_interval": interval(round(top1 * images), images),
        "val_top1_by_seed": [each.val_top1 for each in outcomes],
        "val_loss": float(np.mean([each.val_loss for each in outcomes])),
        "steps": sum(each.steps for each in outcomes),
        "train_seconds": round(sum(each.train_seconds for each in outcomes), 2),
    }


def summarise(points: Sequence[Point], settings: SearchSettings, ledger: Ledger) -> dict[str, Any]:
    rows = [point_row(point, settings, ledger) for point in points]
    scored = [row for row in rows if row["val_top1"] is not None]
    if not scored:
        causes = [f"{row['name']}: {row['cause']}" for row in rows if "cause" in row]
        if any(row["status"] in ("out_of_time", "not_tried") for row in rows) and settings.time_budget:
            causes.insert(0, "the time budget ran out; run the command again to go on")
        raise UserError(f"No trial gave a model. {' | '.join(causes[:6])}")

    # One lucky seed doesn't outrank a mean, nor a part of a schedule the whole.
    best = max(
        scored,
        key=lambda r: (r["percent_trained"], len(r["val_top1_by_seed"]), r["val_top1"], -r["val_loss"]),
    )
    rivals = [
        row["name"]
        for row in sorted(scored, key=lambda row: row["multiply_adds"])
        if row["multiply_adds"] < best["multiply_adds"]
        and row["percent_trained"] == best["percent_trained"]
        and not _distinguishable(*(_outcomes(each["name"], settings, ledger)[1] for each in (best, row)))
    ]
    notes = []
    if rivals:
        notes.append(f"On this validation split, {best['name']} can't be told from the cheaper {', '.join(rivals)}.")
    if len({row["pretrained"] for row in scored}) > 1:
        scratch = ", ".join(row["name"] for row in scored if not row["pretrained"])
        notes.append(f"No pretrained weights exist for {scratch}: trained from scratch, against pretrained networks.")
    if ledger.read().deadline and any(row["status"] in ("out_of_time", "not_tried") for row in rows):
        notes.append("Not every point was tried to its end within the time budget.")
    return {"trials": rows, "best": best | {"cheaper_and_as_good": rivals}, "notes": notes}


def _distinguishable(best: Sequence[Outcome], other: Sequence[Outcome]) -> bool:
    """A paired test over the validation images, widened by the spread between seeds."""
    hits = [np.array([list(outcome.hits) for outcome in side], dtype=float) for side in (best, other)]
    gains = hits[0].mean(0) - hits[1].mean(0)
    between_seeds = sum(side.mean(1).var(ddof=1) / len(side) for side in hits if len(side) > 1)
    return bool(gains.mean() > stats.norm.ppf(0.975) * math.sqrt(gains.var() / len(gains) + between_seeds))
