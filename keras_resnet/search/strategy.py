"""Which trials to run next, as a function of the settings and of the results so far."""

import math
from collections.abc import Sequence

from keras_resnet.config.search import HALVING_ROUNDS, SearchSettings
from keras_resnet.search.results import ruled_out
from keras_resnet.search.sampling import INITIAL_POINTS, most_promising, random_points
from keras_resnet.search.space import Point
from keras_resnet.search.store import SearchStore, TrialSpec

DEFAULT_SAMPLES = 10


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
        names = [point.name for point in self.points]
        self.drawn = names if settings.strategy == "grid" else random_points(self.points, self.count, settings.seed)
        self._proposals: dict[tuple[tuple[str, ...], int], str] = {}
        self.rounds = HALVING_ROUNDS if settings.strategy == "halving" else ((100, 1),)

    def due(self, under_way: Sequence[TrialSpec] = ()) -> list[TrialSpec]:
        """The unfinished trials of the earliest unfinished round. With none, the search is over."""
        names = self._bayesian(under_way) if self.settings.strategy == "bayesian" else self.initial_points()
        for percent, share in self.rounds:
            specs = [TrialSpec(name, 0, percent) for name in names[: self._survivors(share)]]
            if waiting := self._unfinished(specs):
                return waiting
            names = self._ranked(specs)
        finalists = names[: self.settings.finalists]
        # A head that is fitted in closed form on all the images is the same for every seed.
        if all((found := self.store.result(TrialSpec(name))) and found.out_of_fold for name in finalists):
            return []
        return self._unfinished([TrialSpec(name, n) for name in finalists for n in range(1, self.settings.repeats)])

    def initial_points(self) -> list[str]:
        """The names of the points in the first round. Those that have begun stay in it, whatever is drawn now."""
        begun = self._begun() if self.count < len(self.points) else []
        chosen = set(list(dict.fromkeys([*begun, *self.drawn]))[: self.count])
        return [point.name for point in self.points if point.name in chosen]

    def expected_share(self) -> float:
        """The share of its schedule that an average point trains for."""
        starts = (0, *(percent for percent, _ in self.rounds))
        stretches = zip(starts, self.rounds, strict=False)
        percents = sum((end - start) * self._survivors(share) for start, (end, share) in stretches)
        repeats = min(self.count, self.settings.finalists) * (self.settings.repeats - 1)
        return (percents / 100 + repeats) / max(self.count, 1)

    def progress(self) -> tuple[int, int]:
        """How many trials have a result, and how many there will be at most."""
        runs = [(0, percent) for percent, _ in self.rounds] + [(n, 100) for n in range(1, self.settings.repeats)]
        done = sum(bool(self.store.result(TrialSpec(point.name, *run))) for point in self.points for run in runs)
        repeats = min(self.count, self.settings.finalists) * (self.settings.repeats - 1)
        return done, sum(self._survivors(share) for _, share in self.rounds) + repeats

    def _survivors(self, share: float) -> int:
        """How many points take part in a round."""
        return math.ceil(round(self.count * share, 6))

    def _unfinished(self, specs: Sequence[TrialSpec]) -> list[TrialSpec]:
        return [spec for spec in specs if self.store.result(spec) is None]

    def _ranked(self, specs: Sequence[TrialSpec]) -> list[str]:
        done = {spec.point: found for spec in specs if (found := self.store.result(spec)) and not found.failure}
        return sorted(done, key=lambda name: (-done[name].val_score, done[name].val_loss or 0))

    def _begun(self, under_way: Sequence[TrialSpec] = ()) -> list[str]:
        return [
            point.name
            for point in self.points
            if (spec := TrialSpec(point.name)) in under_way
            or self.store.run_folder(spec).exists()
            or self.store.result(spec)
        ]

    def _bayesian(self, under_way: Sequence[TrialSpec]) -> list[str]:
        """The points begun so far, then the most promising one."""
        begun = self._begun(under_way)
        if len(begun) >= self.count:
            return begun
        scores = {
            name: found.val_score
            for name in begun
            if (found := self.store.result(TrialSpec(name))) and not found.failure
        }
        if len(scores) < INITIAL_POINTS:
            return [*begun, next(name for name in self.drawn if name not in begun)]
        # Idle workers and the chief ask twice a second, and a proposal takes about as long.
        if (state := (tuple(begun), len(scores))) not in self._proposals:
            fresh = [point for point in self.points if point.name not in begun]
            self._proposals[state] = most_promising(self.points, scores, fresh, self.settings.seed)
        return [*begun, self._proposals[state]]
