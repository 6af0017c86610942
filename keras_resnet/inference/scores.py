"""Accuracy with its uncertainty."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import precision_recall_fscore_support


def interval(correct: int, count: int) -> list[float]:
    """Wilson's 95% interval, which holds for small counts and for accuracy near one."""
    return list(map(float, stats.binomtest(correct, count).proportion_ci(method="wilson")))


def losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-12))


def score(probabilities: np.ndarray, labels: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, :5]
    hits, count = ranked == labels[:, None], len(labels)
    result: dict[str, Any] = {}
    for name, correct in ("top1", int(hits[:, 0].sum())), ("top5", int(hits.sum())):
        result |= {name: correct / count, f"{name}_interval": interval(correct, count)}
    seen = np.union1d(labels, ranked[:, 0])
    precisions, recalls, _, counts = precision_recall_fscore_support(
        labels, ranked[:, 0], average=None, zero_division=np.nan
    )
    classes = [
        {"name": class_names[index], "precision": _known(precision), "recall": _known(recall), "count": int(images)}
        for index, precision, recall, images in zip(seen, precisions, recalls, counts, strict=True)
    ]
    return result | {"count": count, "loss": float(losses(probabilities, labels).mean()), "classes": classes}


def _known(share: float) -> float | None:
    return None if np.isnan(share) else float(share)


def describe(result: dict[str, Any], key: str = "top1") -> str:
    low, high = result[f"{key}_interval"]
    return f"{result[key]:.2%} (95% interval {low:.1%} to {high:.1%})"
