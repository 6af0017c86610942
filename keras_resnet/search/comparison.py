"""Compare models by a paired bootstrap of the groups of images.

All are scored on the same samples, so only the scores need to be kept.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy import stats

from keras_resnet.config.search import Resampled, TrialResult
from keras_resnet.tasks import TASKS, Classify, Task
from keras_resnet.tasks.metrics import Bootstrap, Groups, group_numbers

SIGNIFICANCE = 0.05
RESAMPLES, SIGN_FLIPS = 100, 20_000
# A model's scores for each seed, by the number of images. There can be two numbers: the held-out images come first,
# and a trial that was scored out of fold has the training images after them.
Evidence = dict[int, list[Resampled]]


def resample(task: Task, metric: str, predicted: np.ndarray, targets: np.ndarray, groups: Groups = None) -> Resampled:
    numbers = group_numbers(groups, len(targets))
    bootstrap = Bootstrap(numbers, RESAMPLES)
    credits = task.credits(predicted, targets, metric) if isinstance(task, Classify) else None
    scores = task.resampled(predicted, targets, np.vstack([bootstrap.counts, bootstrap.counts[1:] == 0]), metric)
    rounded = scores.round(6).tolist()
    return Resampled(
        score=float(scores[0]),
        drawn=rounded[1 : RESAMPLES + 1],
        left_out=rounded[RESAMPLES + 1 :],
        groups=bootstrap.groups,
        credits=[] if credits is None else np.bincount(numbers, credits).tolist(),
    )


def evidence(results: Sequence[TrialResult], lengths: Collection[int] = ()) -> Evidence:
    """From a trial's seeds. `lengths` are the numbers of images that its rivals were scored on."""
    seeds = [result.resampled or _from_hits(result.hits, lengths) for result in results]
    return {count: [seed[count] for seed in seeds] for count in set.intersection(*map(set, seeds))}


def _from_hits(hits: str, lengths: Collection[int]) -> dict[int, Resampled]:
    """Accuracy is the same as if every image were of the class "right"."""
    task, predicted = TASKS["classify"](("wrong", "right")), np.eye(2)[list(map(int, hits))]
    counts = {min(length, len(hits)) for length in (*lengths, len(hits))}
    return {count: resample(task, "top1", predicted[:count], np.eye(2)[[1] * count]) for count in counts}


def shared_scores(candidates: Sequence[Evidence]) -> list[float]:
    return [float(np.mean([seed.score for seed in seeds])) for seeds in _on_shared_images(candidates)[1]]


def paired_test(winner: Evidence, rival: Evidence, rivals: int) -> dict[str, Any]:
    """Whether the winner is better than one of its `rivals`, by more than the choice of groups and seeds explains."""
    images, sides = _on_shared_images([winner, rival])
    (own, other), groups = shared_scores([winner, rival]), sides[0][0].groups or images
    gains = np.subtract(*(np.mean([seed.drawn for seed in seeds], 0) for seeds in sides))
    between_seeds = sum(np.var([seed.score for seed in seeds], ddof=1) / len(seeds) for seeds in sides if seeds[1:])
    # A bootstrap understates the spread of few groups, and of one it knows nothing.
    error = math.sqrt(gains.var() * groups / max(1, groups - 1) + between_seeds)
    p_value = float(stats.t.sf((own - other) / (error or 1e-12), groups - 1)) if groups > 1 else 0.5
    credits = [np.mean([seed.credits for seed in seeds], 0) for seeds in sides]
    if len(credits[0]) == len(credits[1]) > 0:
        # This test holds where few groups differ, and it is exact. Only the other takes in the spread between seeds.
        exact = _sign_flip_test(credits[0] - credits[1])
        p_value = max(exact, p_value) if between_seeds else exact
    # The best of many beats some by luck, so the rivals share the level.
    tied = p_value >= SIGNIFICANCE / max(2, rivals)
    return {"images": images, "groups": groups, "difference": other - own, "p_value": p_value, "tied": tied}


def _sign_flip_test(gains: np.ndarray) -> float:
    """How often the groups' gains would add up to as much if each had a random sign. With equal sizes, McNemar's."""
    gains = gains[np.abs(gains) > 1e-12]
    sizes, counts = np.unique(np.abs(gains).round(12), return_counts=True)
    if len(sizes) < 2:
        return float(stats.binom.sf((gains > 0).sum() - 1, len(gains), 0.5))
    rng, sums = np.random.default_rng(0), np.zeros(SIGN_FLIPS)
    for size, count in zip(sizes, counts, strict=True):
        sums += size * (2 * rng.binomial(count, 0.5, SIGN_FLIPS) - count)
    return float(1 + (sums >= gains.sum() - 1e-8).sum()) / (1 + SIGN_FLIPS)


def mean_hits(results: Sequence[TrialResult], images: int) -> np.ndarray:
    """For each of the first images, the share of the seeds that get it right."""
    return np.array([list(result.hits[:images]) for result in results], float).mean(0)


def only_right(first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
    """From each image's hits: on how many the first does better, and on how many the second."""
    return int((first > second).sum()), int((second > first).sum())


def corrected(candidates: Sequence[Evidence]) -> float:
    """What picking the best achieves on new images: pick on a bootstrap sample, and score on the groups left out."""
    sides = _on_shared_images(candidates)[1]
    drawn = np.array([np.mean([seed.drawn for seed in seeds], 0) for seeds in sides])
    left_out = np.array([np.mean([seed.left_out for seed in seeds], 0) for seeds in sides])
    # Average precision comes out higher on fewer images. Each trial's mean is put back at its score on all of them.
    left_out += np.array(shared_scores(candidates))[:, None] - left_out.mean(1, keepdims=True)
    return float(np.average(left_out, axis=0, weights=drawn == drawn.max(0)).mean().clip(0, 1))


def _on_shared_images(candidates: Sequence[Evidence]) -> tuple[int, list[list[Resampled]]]:
    count = max(set.intersection(*map(set, candidates)))
    return count, [each[count] for each in candidates]
