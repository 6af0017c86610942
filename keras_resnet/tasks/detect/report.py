"""Which of a detector's boxes were found, missed and false, for its report."""

from typing import TYPE_CHECKING, Any

import numpy as np

from keras_resnet.data.dataset import Split
from keras_resnet.data.targets import PLAIN, Boxes
from keras_resnet.reports.charts import precision_recall
from keras_resnet.reports.drawing import (
    FALSE,
    FOUND,
    IGNORED,
    LEGEND,
    MISSED,
    SIDE,
    Judged,
    Outline,
    resized,
    with_outlines,
)
from keras_resnet.tasks.detect.coco_scores import Scored

if TYPE_CHECKING:
    from keras_resnet.tasks.detect import Detect

SHOWN_PICTURES, SHOWN_CURVES = 12, 10
# Rows of COCO's ten overlaps.
OVERLAPS = {"IoU 0.5": 0, "IoU 0.75": 5}
# With more boxes than this, only the mistakes get captions.
CROWDED = 8


def report_values(task: "Detect", predicted: np.ndarray, truth: np.ndarray, split: Split) -> dict[str, Any]:
    names = task.class_names
    scored = Scored(list(predicted), list(truth), len(names))
    outcomes = [_outcomes(task, predicted[n], truth[n], *scored.matches(n)) for n in range(len(truth))]
    counts = np.array([[len(boxes.classes) for boxes in each] for each in outcomes])
    mistakes = counts[:, 1:].sum(1)
    worst = [n for n in np.lexsort((counts[:, 0], -mistakes))[:SHOWN_PICTURES].tolist() if mistakes[n]]
    pictures = [
        Judged(
            split.names[n],
            with_outlines(resized(split.image(n), SIDE, SIDE), _outlines(names, truth[n], *outcomes[n])),
            *counts[n].tolist(),
        )
        for n in worst
    ]
    precision = scored.precision
    present = np.flatnonzero(precision[0, 0] >= 0)
    weakest = np.sort(present[np.argsort(precision.mean((0, 1))[present], kind="stable")[:SHOWN_CURVES]])
    curves = {names[n]: precision[list(OVERLAPS.values()), :, n] for n in weakest}
    return {
        "worst_pictures": pictures,
        "legend": LEGEND,
        "box_counts": dict(zip(("found", "missed", "false"), counts.sum(0).tolist(), strict=True)),
        "precision_recall": precision_recall(curves, tuple(OVERLAPS)) if curves else None,
        "curves_of": len(curves) if len(curves) < len(present) else None,
    }


def _outcomes(
    task: "Detect", predicted: Boxes, truth: Boxes, verdicts: np.ndarray, finders: np.ndarray
) -> tuple[Boxes, Boxes, Boxes]:
    """The found, missed and false boxes. The best predictions are matched first, so a threshold changes no match."""
    count = len(task.confident(predicted).classes)
    confident, verdicts = predicted.take(slice(count)), verdicts[:count]
    missed = (truth.marks == PLAIN) & ((finders < 0) | (finders >= count))
    return confident.take(verdicts == 1), truth.take(missed), confident.take(verdicts == 0)


def _outlines(names: tuple[str, ...], truth: Boxes, found: Boxes, missed: Boxes, false: Boxes) -> list[Outline]:
    def captions(boxes: Boxes) -> list[str]:
        return [f"{names[n]} {score:.0%}" for n, score in zip(boxes.classes, boxes.scores, strict=True)]

    crowded = sum(len(each.classes) for each in (found, missed, false)) > CROWDED
    return [
        *map(MISSED.outline, missed.corners, [names[n] for n in missed.classes]),
        *map(FALSE.outline, false.corners, captions(false)),
        *map(FOUND.outline, found.corners, [""] * len(found.classes) if crowded else captions(found)),
        *map(IGNORED.outline, truth.corners[truth.marks != PLAIN]),
    ]
