"""Compare trials image by image. `hits` has a row for each seed, and a 1 for each image that was right."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from keras_resnet.config.search import TrialResult

SIGNIFICANCE = 0.05
RESAMPLES = 500
CORRECTED = "corrected_accuracy"


def evidence(results: Sequence[TrialResult]) -> np.ndarray:
    return np.vstack(on_shared_images(*(np.array([list(result.hits)], float) for result in results)))


def shared_scores(candidates: Sequence[np.ndarray]) -> list[float]:
    return [float(each.mean()) for each in on_shared_images(*candidates)]


def on_shared_images(*hits: np.ndarray) -> list[np.ndarray]:
    """The held-out images come first. A trial that was scored out of fold has the training images after them."""
    count = min(each.shape[1] for each in hits)
    return [each[:, :count] for each in hits]


def paired_test(winner: np.ndarray, rival: np.ndarray, rivals: int) -> dict[str, Any]:
    """Whether the winner is better than one of its `rivals`, by more than the choice of images and seeds explains."""
    sides = on_shared_images(winner, rival)
    gains = sides[0].mean(0) - sides[1].mean(0)
    better, worse = int((gains > 0).sum()), int((gains < 0).sum())
    between_seeds = sum(side.mean(1).var(ddof=1) / len(side) for side in sides if len(side) > 1)
    error = math.sqrt(gains.var() / len(gains) + between_seeds)
    # McNemar's exact test holds where few images differ. The normal one takes in the spread between seeds.
    p_value = max(stats.binom.sf(better - 1, better + worse, 0.5), stats.norm.sf(gains.mean() / (error or 1e-12)))
    return {
        "images": len(gains),
        "only_winner_right": better,
        "only_this_right": worse,
        "p_value": float(p_value),
        "tied": is_tied(float(p_value), rivals),
    }


def is_tied(p_value: float, rivals: int) -> bool:
    # The best of many beats some by luck, so the rivals share the level.
    return p_value >= SIGNIFICANCE / max(2, rivals)


def corrected(candidates: Sequence[np.ndarray]) -> float:
    """What picking the best achieves on new images: pick on a bootstrap sample, and score on the images left out."""
    hits = np.array([each.mean(0) for each in on_shared_images(*candidates)])
    generator, count, found = np.random.default_rng(0), hits.shape[1], []
    for _ in range(RESAMPLES):
        drawn = np.bincount(generator.integers(count, size=count), minlength=count)
        scores = hits @ drawn
        if not drawn.all():
            found.append(hits[scores == scores.max()][:, drawn == 0].mean())
    return float(np.mean(found or hits))
