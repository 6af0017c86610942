"""Fit the classifier alone, on features that were computed once."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from keras_resnet.tasks import Task

# scikit-learn's C, for features scaled to a mean squared length of one.
INVERSE_PENALTIES = (1, 3, 10, 30, 100, 300, 1000)
FOLDS = 5
MANY_IMAGES = 3000


def fit_head(
    task: Task,
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    widths: Sequence[int] = (),
    c: float | None = None,
) -> list[np.ndarray]:
    """A dense layer's kernel and bias, by logistic regression. The inverse penalty `c` is by default searched.

    `widths` are the channels of each stage, where the features come from several.
    """
    centre, scale = features.mean(0), np.ones(features.shape[1])
    if len(widths) > 1:
        # Stages differ much in scale, so their features are standardised and each stage gets the same length.
        deviations = np.split(features.std(0), np.cumsum(widths[:-1]))
        scale = np.concatenate([(each + 0.1 * each.mean() + 1e-6) * np.sqrt(len(each)) for each in deviations])
    scale *= max(float(np.sqrt((((features - centre) / scale) ** 2).sum(1).mean())), 1e-6)
    x = ((features - centre) / scale).astype(np.float32)
    # On small matrices, BLAS threads cost more than they give.
    with warnings.catch_warnings(), threadpool_limits(1 if len(x) < MANY_IMAGES else None):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        kernel, bias = task.fit_linear(x, targets, weights, c or _cross_validated(task, x, targets, weights))
    kernel = kernel / scale[:, None]
    return [kernel.astype(np.float32), (bias - centre @ kernel).astype(np.float32)]


def _cross_validated(task: Task, x: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    if np.count_nonzero(targets.sum(0) >= FOLDS) < 2:
        return 30
    # Images with the same labels are dealt out in turn, which stratifies the folds.
    folds = np.empty(len(x), int)
    folds[np.lexsort([np.random.default_rng(0).random(len(x)), *targets.T])] = np.arange(len(x)) % FOLDS
    total = np.zeros(len(INVERSE_PENALTIES))
    for fold in range(FOLDS if len(x) < MANY_IMAGES else 1):
        train = folds != fold
        held_out = ~train & ~targets[:, ~targets[train].any(0)].any(1)
        for index, c in enumerate(INVERSE_PENALTIES):
            kernel, bias = task.fit_linear(x[train], targets[train], weights[train], c)
            total[index] += weights[held_out] @ task.losses(
                task.activate(x[held_out] @ kernel + bias), targets[held_out]
            )
    return INVERSE_PENALTIES[int(total.argmin())]
