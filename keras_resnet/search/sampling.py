"""Keras Tuner's random and Bayesian oracles choose the points. Each is made anew from the results."""

import warnings
from collections.abc import Mapping, Sequence

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_resnet.search.space import Point
from keras_resnet.search.trials import search_space, with_values

# The oracles draw from every combination, also those that were drawn before or ruled out.
DRAWS_PER_POINT = 20
# Bayesian search begins with this many points at random.
INITIAL_POINTS = 3
# The variance of a score's noise, relative to that of all scores. Keras Tuner's default takes scores as exact.
NOISE = 0.01
OBJECTIVE = keras_tuner.Objective("score", "max")


def random_points(points: Sequence[Point], count: int, seed: int) -> list[str]:
    """The names of `count` different points."""
    names = {frozenset(point.values.items()): point.name for point in points}
    # Keras Tuner takes a seed of 0 as none, and counts up from its seed for each value that it draws.
    oracle = keras_tuner.oracles.RandomSearchOracle(
        OBJECTIVE, seed=1 + seed * 1_000_003, hyperparameters=search_space(point.values for point in points)
    )
    drawn: list[str] = []
    for _ in range(DRAWS_PER_POINT * count if count < len(points) else 0):
        values = frozenset(oracle.populate_space("next")["values"].items())
        if len(drawn) == count:
            break
        if values in names:
            drawn.append(names.pop(values))
    return [*drawn, *names.values()][:count]


def most_promising(points: Sequence[Point], scores: Mapping[str, float], fresh: Sequence[Point], seed: int) -> str:
    """The one of the `fresh` points that the Bayesian oracle would try next."""
    space = search_space(point.values for point in points)
    oracle = keras_tuner.oracles.BayesianOptimizationOracle(
        OBJECTIVE, num_initial_points=INITIAL_POINTS, alpha=NOISE, seed=1 + seed, hyperparameters=space
    )
    for point in points:
        if point.name in scores:
            trial = oracle.trials[point.name] = Trial(with_values(space, point.values), point.name)
            trial.status, trial.score = TrialStatus.COMPLETED, scores[point.name]
    with warnings.catch_warnings(action="ignore"):
        proposed = oracle.populate_space("next")["values"]
        if match := next((point for point in fresh if point.values == proposed), None):
            return match.name
        # It rounds a continuous optimum, often to a point that was tried. Then its model ranks the untried ones.
        positions = [[hp.value_to_prob(point.values.get(hp.name, hp.default)) for hp in space.space] for point in fresh]
        loss, spread = oracle.gpr.predict(positions, return_std=True)
    return fresh[int(np.argmin(loss - oracle.beta * spread))].name
