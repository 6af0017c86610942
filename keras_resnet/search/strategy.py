"""Which trials to run next, as a function of the settings and of the results so far."""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from keras_resnet.config.search import SearchSettings
from keras_resnet.search.space import Point
from keras_resnet.search.store import SearchStore, TrialSpec

# Halving's rounds: the percentage of the schedule, and the share of all points that get that far.
HALVING_ROUNDS = ((25, 1), (50, 1 / 3), (100, 1 / 6))
DEFAULT_SAMPLES = 10
# The weight of uncertainty in the upper confidence bound, as in Keras Tuner's own Bayesian oracle.
EXPLORATION = 2.6


def ruled_out(point: Point, settings: SearchSettings, store: SearchStore) -> str | None:
    cost = store.cost(point)
    if cost and settings.max_params and (cost.parameters or 0) > settings.max_params:
        return f"{cost.parameters:,} parameters are over --max-params"
    if cost and settings.max_latency_ms and (cost.latency_ms or 0) > settings.max_latency_ms:
        return f"{cost.latency_ms:.2f} ms is over --max-latency-ms"
    return None


class Strategy:
    def __init__(self, points: Sequence[Point], settings: SearchSettings, store: SearchStore) -> None:
        self.settings, self.store = settings, store
        self.points = [
            point
            for point in points
            if not ruled_out(point, settings, store) and not ((cost := store.cost(point)) and cost.failure)
        ]
        sampled = settings.strategy in ("random", "bayesian")
        self.count = min(len(self.points), settings.max_trials or (DEFAULT_SAMPLES if sampled else len(self.points)))
        if sampled or (settings.strategy == "halving" and self.count < len(self.points)):
            self.points = [self.points[i] for i in np.random.default_rng(settings.seed).permutation(len(self.points))]
        self.rounds = HALVING_ROUNDS if settings.strategy == "halving" else ((100, 1),)

    def due(self, under_way: Sequence[TrialSpec] = ()) -> list[TrialSpec]:
        """The unfinished trials of the earliest unfinished round. With none, the search is over."""
        names = self._bayesian(under_way) if self.settings.strategy == "bayesian" else self.initial_points()
        for percent, share in self.rounds:
            specs = [TrialSpec(name, 0, percent) for name in names[: self._survivors(share)]]
            if waiting := self._unfinished(specs):
                return waiting
            names = self._ranked(specs)
        repeats = range(1, self.settings.repeats)
        return self._unfinished([TrialSpec(name, n) for name in names[: self.settings.finalists] for n in repeats])

    def initial_points(self) -> list[str]:
        """The names of the points in the first round."""
        return [point.name for point in self.points[: self.count]]

    def expected_share(self) -> float:
        """The share of its schedule that an average point trains for."""
        starts = (0, *(percent for percent, _ in self.rounds))
        stretches = zip(starts, self.rounds, strict=False)
        percents = sum((end - start) * self._survivors(share) for start, (end, share) in stretches)
        repeats = min(self.count, self.settings.finalists) * (self.settings.repeats - 1)
        return (percents / 100 + repeats) / max(self.count, 1)

    def _survivors(self, share: float) -> int:
        """How many points take part in a round."""
        return math.ceil(round(self.count * share, 6))

    def _unfinished(self, specs: Sequence[TrialSpec]) -> list[TrialSpec]:
        return [spec for spec in specs if self.store.result(spec) is None]

    def _ranked(self, specs: Sequence[TrialSpec]) -> list[str]:
        done = {spec.point: found for spec in specs if (found := self.store.result(spec)) and not found.failure}
        return sorted(done, key=lambda name: (-done[name].val_score, done[name].val_loss))

    def _bayesian(self, under_way: Sequence[TrialSpec]) -> list[str]:
        """The points begun so far, then the most promising one. Keras Tuner's own oracle would repeat points."""
        begun = [
            point.name
            for point in self.points
            if (spec := TrialSpec(point.name)) in under_way
            or self.store.run_folder(spec).exists()
            or self.store.result(spec)
        ]
        fresh = [point.name for point in self.points if point.name not in begun]
        if len(begun) >= self.count:
            return begun
        scores = {
            name: found.val_score
            for name in begun
            if (found := self.store.result(TrialSpec(name))) and not found.failure
        }
        if len(scores) < 3:
            return [*begun, fresh[0]]
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        coordinates = dict(zip((point.name for point in self.points), self._coordinates(), strict=True))
        kernel = kernels.Matern(1, (0.3, 10), nu=2.5) + kernels.WhiteKernel(0.05, (1e-3, 0.5))
        with warnings.catch_warnings(action="ignore"):
            fitted = GaussianProcessRegressor(kernel, normalize_y=True).fit(
                [coordinates[n] for n in scores], [*scores.values()]
            )
        mean, spread = fitted.predict([coordinates[name] for name in fresh], return_std=True)
        return [*begun, fresh[int(np.argmax(mean + EXPLORATION * spread))]]

    def _coordinates(self) -> np.ndarray:
        """Numbers by their rank from 0 to 1, and names one-hot."""
        columns = []
        for dimension in self.points[0].values:
            distinct, ranks = np.unique([point.values[dimension] for point in self.points], return_inverse=True)
            named = distinct.dtype.kind == "U"
            columns.append(np.eye(len(distinct))[ranks] / 2 if named else ranks[:, None] / max(1, len(distinct) - 1))
        return np.hstack(columns)
