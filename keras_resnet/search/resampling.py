"""Compare trials by a paired bootstrap, where the score is no mean over images, as mAP is not.

All trials are scored on the same samples of the images, so only the scores need to be kept.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from keras_resnet.config.search import Resampled, TrialResult
from keras_resnet.search.comparison import is_tied
from keras_resnet.tasks import Task

RESAMPLES = 100
CORRECTED = "corrected_map"
# A trial's scores for each seed, by the number of images. See `comparison.on_shared_images` for why there can be two.
Evidence = dict[int, list[Resampled]]


def resample(task: Task, predicted: np.ndarray, targets: np.ndarray) -> Resampled:
    count = len(targets)
    # Unlike a Generator's, these draws stay the same in every version of NumPy, which a search may outlast.
    drawn = np.random.RandomState(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    scores = task.resampled_metric(predicted, targets, np.vstack([np.ones(count, int), drawn, drawn == 0]))
    rounded = scores.round(6).tolist()
    return Resampled(score=float(scores[0]), drawn=rounded[1 : RESAMPLES + 1], left_out=rounded[RESAMPLES + 1 :])


def evidence(results: Sequence[TrialResult]) -> Evidence:
    shared = set.intersection(*(set(result.resampled) for result in results))
    return {count: [result.resampled[count] for result in results] for count in shared}


def shared_scores(candidates: Sequence[Evidence]) -> list[float]:
    return [float(np.mean([seed.score for seed in seeds])) for seeds in _on_shared_images(candidates)[1]]


def paired_test(winner: Evidence, rival: Evidence, rivals: int) -> dict[str, Any]:
    """Whether the winner is better than one of its `rivals`, by more than the choice of images and seeds explains."""
    count, sides = _on_shared_images([winner, rival])
    own, other = shared_scores([winner, rival])
    gain = own - other
    gains = np.subtract(*(np.mean([seed.drawn for seed in seeds], 0) for seeds in sides))
    between_seeds = sum(np.var([seed.score for seed in seeds], ddof=1) / len(seeds) for seeds in sides if seeds[1:])
    # A bootstrap understates the spread of few images, and of one it knows nothing.
    error = math.sqrt(gains.var() * count / max(1, count - 1) + between_seeds)
    p_value = float(stats.t.sf(gain / (error or 1e-12), count - 1)) if count > 1 else 0.5
    return {"images": count, "difference": other - own, "p_value": p_value, "tied": is_tied(p_value, rivals)}


def corrected(candidates: Sequence[Evidence]) -> float:
    """What picking the best achieves on new images: pick on a bootstrap sample, and score on the images left out."""
    sides = _on_shared_images(candidates)[1]
    drawn = np.array([np.mean([seed.drawn for seed in seeds], 0) for seeds in sides])
    left_out = np.array([np.mean([seed.left_out for seed in seeds], 0) for seeds in sides])
    # Average precision comes out higher on fewer images. Each trial's mean is put back at its score on all of them.
    left_out += np.array(shared_scores(candidates))[:, None] - left_out.mean(1, keepdims=True)
    return float(np.average(left_out, axis=0, weights=drawn == drawn.max(0)).mean().clip(0, 1))


def _on_shared_images(candidates: Sequence[Evidence]) -> tuple[int, list[list[Resampled]]]:
    count = max(set.intersection(*map(set, candidates)))
    return count, [each[count] for each in candidates]
