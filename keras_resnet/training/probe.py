"""Fit the classifier alone, on features that were computed once."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from threadpoolctl import threadpool_limits

from keras_resnet.inference.scores import losses
from keras_resnet.training.batches import class_weights

# scikit-learn's C, for features scaled to a mean squared length of one.
STRENGTHS = (1, 3, 10, 30, 100, 300, 1000)
FOLDS = 5
MANY_IMAGES = 3000
# Low enough never to win. Much lower, and label smoothing would make its share of the loss huge.
ABSENT_LOGIT = -12


def fit_head(
    features: np.ndarray, labels: np.ndarray, classes: int, *, balanced: bool, strength: float | None = None
) -> list[np.ndarray]:
    """A dense layer's kernel and bias, by logistic regression whose `strength` is by default cross-validated."""
    centre = features.mean(0)
    scale = max(float(np.sqrt(((features - centre) ** 2).sum(1).mean())), 1e-6)
    x = (features - centre) / scale
    weights = class_weights(labels, classes)[labels] if balanced else np.ones(len(labels))
    # On small matrices, BLAS threads cost more than they give.
    with warnings.catch_warnings(), threadpool_limits(1 if len(x) < MANY_IMAGES else None):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The (least populated class|number of unique classes)")
        fitted = LogisticRegression(C=strength or _best_strength(x, labels, weights), max_iter=300).fit(
            x, labels, weights
        )

    rows, intercepts = fitted.coef_, fitted.intercept_
    if len(fitted.classes_) == 2:
        rows, intercepts = np.concatenate([-rows, rows]) / 2, np.concatenate([-intercepts, intercepts]) / 2
    # A class without training images is never predicted.
    kernel, bias = np.zeros((x.shape[1], classes), np.float32), np.full(classes, ABSENT_LOGIT, np.float32)
    kernel[:, fitted.classes_] = rows.T / scale
    bias[fitted.classes_] = intercepts - rows @ centre / scale
    return [kernel, bias]


def _best_strength(x: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    counts = np.bincount(labels)
    if np.count_nonzero(counts >= FOLDS) < 2:
        return 30
    folds = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(x, labels))
    total = np.zeros(len(STRENGTHS))
    for train, held_out in folds[: FOLDS if len(x) < MANY_IMAGES else 1]:
        held_out = held_out[np.isin(labels[held_out], labels[train])]
        model = LogisticRegression(max_iter=100, warm_start=True)
        for index, strength in enumerate(STRENGTHS):
            model.set_params(C=strength).fit(x[train], labels[train], weights[train])
            columns = np.searchsorted(model.classes_, labels[held_out])
            total[index] += weights[held_out] @ losses(model.predict_proba(x[held_out]), columns)
    return STRENGTHS[int(total.argmin())]
