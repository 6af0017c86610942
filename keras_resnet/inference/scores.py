"""Accuracy with its uncertainty."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Z_95 = 1.959964


def interval(correct: int, count: int) -> list[float]:
    """Wilson's 95% interval, which holds for small counts and for accuracy near one."""
    share, spread = correct / count, Z_95**2 / count
    centre, reach = share + spread / 2, math.sqrt(spread * (share * (1 - share) + spread / 4))
    return [max(0, (centre - reach) / (1 + spread)), min(1, (centre + reach) / (1 + spread))]


def losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-12))


def score(probabilities: np.ndarray, labels: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, :5]
    hits, count = ranked == labels[:, None], len(labels)
    result: dict[str, Any] = {}
    for name, correct in ("top1", int(hits[:, 0].sum())), ("top5", int(hits.sum())):
        result |= {name: correct / count, f"{name}_interval": interval(correct, count)}
    right, present, guessed = (
        np.bincount(each, minlength=len(class_names)).tolist() for each in (labels[hits[:, 0]], labels, ranked[:, 0])
    )
    classes = [
        {
            "name": name,
            "precision": right[index] / guessed[index] if guessed[index] else None,
            "recall": right[index] / present[index] if present[index] else None,
            "count": present[index],
        }
        for index, name in enumerate(class_names)
        if present[index] or guessed[index]
    ]
    return result | {"count": count, "loss": float(losses(probabilities, labels).mean()), "classes": classes}


def describe(result: dict[str, Any], key: str = "top1") -> str:
    low, high = result[f"{key}_interval"]
    return f"{result[key]:.2%} (95% interval {low:.1%} to {high:.1%})"
