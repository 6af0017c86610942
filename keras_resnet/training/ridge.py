"""A dense layer by ridge regression, whose leave-one-out predictions have a closed form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from keras_resnet.console import working
from keras_resnet.tasks import ImageLevel

# For features with a mean squared length of one.
PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


@dataclass(frozen=True)
class RidgeHead:
    """A dense layer that gives calibrated logits."""

    kernel: np.ndarray
    bias: np.ndarray
    # Each image's logits from the head that is fitted without it and the rest of its group.
    out_of_fold: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


@working("Fitting the head")
def fit_ridge(
    task: ImageLevel,
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    *,
    groups: np.ndarray | None = None,
    widths: Sequence[int] = (),
    penalties: Sequence[float] = PENALTIES,
    prior: np.ndarray | None = None,
) -> RidgeHead:
    """`groups` numbers the sets of images that are left out together. `widths` has each stage's number of features.

    The penalty pulls the kernel towards `prior`, or else towards zero.
    """
    groups = np.arange(len(features)) if groups is None else groups
    centre, scale = features.mean(0, dtype=float), _scales(features, widths or [features.shape[1]])
    from_prior = 0 if prior is None else (features - centre) @ prior
    y = task.ridge_targets(targets) - from_prior
    solution, scores = np.zeros((features.shape[1] + 1, y.shape[1])), np.zeros(y.shape)

    def x(rows: np.ndarray) -> np.ndarray:
        # The column of ones is the bias.
        return np.column_stack([(features[rows] - centre) / scale, np.ones(rows.sum())])

    # A target is fitted without the images where it is unknown. Targets with the same such images share a regression.
    alike: dict[bytes, list[int]] = {}
    for column, unknown in enumerate(np.isnan(y.T)):
        alike.setdefault(unknown.tobytes(), []).append(column)
    for columns in alike.values():
        if (rows := ~np.isnan(y[:, columns[0]])).any():
            cells = np.ix_(rows, columns)
            solution[:, columns], scores[cells] = _regress(x(rows), y[cells], weights[rows], groups[rows], penalties)
            scores[np.ix_(~rows, columns)] = x(~rows) @ solution[:, columns]
    scores += from_prior

    slope, offset = task.ridge_calibration(scores, targets)
    kernel = slope * (solution[:-1] / scale[:, None] + (0 if prior is None else prior))
    bias = slope * solution[-1] + offset - centre @ kernel
    return RidgeHead(kernel.astype(np.float32), bias.astype(np.float32), slope * scores + offset)


def _regress(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, groups: np.ndarray, penalties: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients under the best penalty, and each row's prediction without its group. `x` is overwritten."""
    groups, root = np.unique(groups, return_inverse=True)[1], np.sqrt(weights.astype(float))[:, None]
    # Rows times the root of their weights make it a weighted regression.
    x *= root
    y = y * root
    values, vectors = _spectrum(x)
    projected = vectors.T @ y

    residuals = [_left_out_residuals(vectors, values / (values + p), projected, y, groups) for p in penalties]
    errors = np.array([np.bincount(groups, (each**2).sum(1)) for each in residuals])
    # A group has no say in the penalty under which it is scored, so no score is the best of several.
    chosen = (errors.sum(1, keepdims=True) - errors).argmin(0)[groups]
    scores = (y - np.array([residuals[index][row] for row, index in enumerate(chosen)])) / root
    return x.T @ (vectors @ (projected / (values + penalties[int(errors.sum(1).argmin())])[:, None])), scores


def _scales(features: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """Stages differ much in width and scale, so each is given the same length."""
    variances = np.split(features.var(0, dtype=float), np.cumsum(widths[:-1], dtype=int))
    return np.repeat([max(np.sqrt(len(widths) * each.sum()), 1e-6) for each in variances], widths)


def _spectrum(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of x xᵀ that are above zero, and their vectors, from the smaller of the two products."""
    few_images = len(x) <= x.shape[1]
    values, vectors = linalg.eigh(x @ x.T if few_images else x.T @ x, driver="evd")
    kept = values > 1e-12 * values[-1]
    return values[kept], vectors[:, kept] if few_images else x @ (vectors[:, kept] / np.sqrt(values[kept]))


def _left_out_residuals(
    vectors: np.ndarray, shrinkage: np.ndarray, projected: np.ndarray, y: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """A group's residuals without it are (I - H)⁻¹ times those with it, where H is its block of the hat matrix."""
    fitted = y - vectors @ (shrinkage[:, None] * projected)
    left_out = fitted / (1 - np.einsum("ij,j,ij->i", vectors, shrinkage, vectors))[:, None]
    for group in np.flatnonzero(np.bincount(groups) > 1):
        rows = np.flatnonzero(groups == group)
        block = (vectors[rows] * shrinkage) @ vectors[rows].T
        left_out[rows] = np.linalg.solve(np.eye(len(rows)) - block, fitted[rows])
    return left_out
