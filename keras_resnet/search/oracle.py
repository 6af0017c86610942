"""Which trials to run next, as a function of the settings and of the results on disk.

A stock oracle writes its state in place, so after a kill that can disagree with the trials. Keras Tuner's GridSearch
also fails or skips points when it resumes. Its Hyperband promotes nothing on a small space, and restarts a promoted
trial's optimizer and schedule.
"""

import math
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_resnet.config.search import HALVING_ROUNDS, TrialResult
from keras_resnet.errors import Busy, UserError
from keras_resnet.files import locked
from keras_resnet.runtime.private import add_oracle_service
from keras_resnet.search.results import SearchStore, TrialSpec
from keras_resnet.search.space import Point
from keras_resnet.search.tuner import ResultsOracle, with_values

DEFAULT_SAMPLES = 10
# Keras Tuner draws from every combination, also those that were drawn before or ruled out.
DRAWS_PER_POINT = 20
# Bayesian search begins with this many points at random.
INITIAL_POINTS = 3
# The variance of a score's noise, relative to that of all scores. Keras Tuner's default takes scores as exact.
NOISE = 0.01
# A worker has this long to lock the trial that it was given. Then another worker may get it.
GRACE_SECONDS = 10


class SearchOracle(ResultsOracle):
    """Hands out the trials that are due. Each one's id is that of a `TrialSpec`."""

    def __init__(self, store: SearchStore, points: Sequence[Point]) -> None:
        self.points = {point.name: point for point in points if not store.ruled_out(point)}
        super().__init__(store, [point.values for point in self.points.values()])
        self.settings = settings = store.settings
        usual = DEFAULT_SAMPLES if settings.strategy in ("random", "bayesian") else len(self.points)
        self.count = min(len(self.points), settings.max_trials or usual)
        self.drawn = list(self.points) if settings.strategy == "grid" else self._random_points()
        # Each round's percentage of the schedule, and how many points take part.
        shares = HALVING_ROUNDS if settings.strategy == "halving" else ((100, 1),)
        self.rounds = {percent: math.ceil(round(self.count * share, 6)) for percent, share in shares}
        self.repeated_trials = min(self.count, settings.finalists) * (settings.repeats - 1)
        self._proposals: dict[tuple[tuple[str, ...], int], str] = {}
        self._handed_out: dict[TrialSpec, float] = {}
        # `keras_tuner.synchronized` keeps its lock after an error, such as a full disk.
        self._lock = threading.RLock()

    def due(self, under_way: Sequence[TrialSpec] = ()) -> list[TrialSpec]:
        """The unfinished trials of the earliest unfinished round. With none, the search is over."""
        if time.time() >= (self.store.read().deadline or math.inf):
            return []
        names = self._bayesian_points(under_way) if self.settings.strategy == "bayesian" else self.initial_points()
        for percent, survivors in self.rounds.items():
            specs = [TrialSpec(name, 0, percent) for name in names[:survivors]]
            if waiting := [spec for spec in specs if not self.store.result(spec)]:
                return waiting
            scored = self._scored(specs)
            names = sorted(scored, key=lambda name: self.store.order(scored[name].val_score, scored[name].val_loss))
        finalists = names[: self.settings.finalists]
        # A head that is fitted in closed form on all the images is the same for every seed.
        if all(scored[name].out_of_fold for name in finalists):
            return []
        repeats = [TrialSpec(name, repeat) for name in finalists for repeat in range(1, self.settings.repeats)]
        return [spec for spec in repeats if not self.store.result(spec)]

    def initial_points(self) -> list[str]:
        """The names of the points in the first round. Those that have begun stay in it, whatever is drawn now."""
        begun = self._begun() if self.count < len(self.points) else []
        chosen = set(list(dict.fromkeys([*begun, *self.drawn]))[: self.count])
        return [name for name in self.points if name in chosen]

    def expected_share(self) -> float:
        """The share of its schedule that an average point trains for."""
        percents = np.diff([0, *self.rounds]) @ list(self.rounds.values())
        return float(percents / 100 + self.repeated_trials) / max(self.count, 1)

    def progress(self) -> tuple[int, int]:
        """How many trials have a result, and how many there will be at most."""
        runs = [(0, percent) for percent in self.rounds] + [(n, 100) for n in range(1, self.settings.repeats)]
        done = sum(bool(self.store.result(TrialSpec(name, *run))) for name in self.points for run in runs)
        return done, sum(self.rounds.values()) + self.repeated_trials

    def _scored(self, specs: Sequence[TrialSpec]) -> dict[str, TrialResult]:
        return {spec.point: found for spec in specs if (found := self.store.result(spec)) and not found.failure}

    def _begun(self, under_way: Sequence[TrialSpec] = ()) -> list[str]:
        return [
            spec.point
            for spec in map(TrialSpec, self.points)
            if spec in under_way or self.store.run_folder(spec.run).exists() or self.store.result(spec)
        ]

    # Keras Tuner's random and Bayesian oracles choose the points. Each is made anew from the results.

    def _random_points(self) -> list[str]:
        names = {frozenset(point.values.items()): name for name, point in self.points.items()}
        # Keras Tuner takes a seed of 0 as none, and counts up from its seed for each value that it draws.
        oracle = keras_tuner.oracles.RandomSearchOracle(
            self.objective, seed=1 + self.settings.seed * 1_000_003, hyperparameters=self.hyperparameters
        )
        drawn: list[str] = []
        for _ in range(DRAWS_PER_POINT * self.count if self.count < len(names) else 0):
            if len(drawn) == self.count:
                break
            if (values := frozenset(oracle.populate_space("next")["values"].items())) in names:
                drawn.append(names.pop(values))
        return [*drawn, *names.values()][: self.count]

    def _bayesian_points(self, under_way: Sequence[TrialSpec]) -> list[str]:
        """The points begun so far, then the most promising one."""
        begun = self._begun(under_way)
        if len(begun) >= self.count:
            return begun
        scored = self._scored([TrialSpec(name) for name in begun])
        if len(scored) < INITIAL_POINTS:
            return [*begun, next(name for name in self.drawn if name not in begun)]
        # Idle workers and the chief ask twice a second, and a proposal takes about as long.
        if (state := (tuple(begun), len(scored))) not in self._proposals:
            fresh = [point for name, point in self.points.items() if name not in begun]
            self._proposals[state] = self._most_promising(fresh, scored).name
        return [*begun, self._proposals[state]]

    def _most_promising(self, fresh: Sequence[Point], scored: Mapping[str, TrialResult]) -> Point:
        space, seed = self.hyperparameters, 1 + self.settings.seed
        oracle = keras_tuner.oracles.BayesianOptimizationOracle(
            self.objective, num_initial_points=INITIAL_POINTS, alpha=NOISE, seed=seed, hyperparameters=space
        )
        for name, result in scored.items():
            trial = oracle.trials[name] = Trial(with_values(space, self.points[name].values), name)
            trial.status, trial.score = TrialStatus.COMPLETED, result.val_score
        with warnings.catch_warnings(action="ignore"):
            proposed = oracle.populate_space("next")["values"]
            if match := next((point for point in fresh if point.values == proposed), None):
                return match
            # It rounds a continuous optimum, often to a point that was tried. Then its model ranks the untried ones.
            places = [[hp.value_to_prob(each.values.get(hp.name, hp.default)) for hp in space.space] for each in fresh]
            loss, spread = oracle.gpr.predict(places, return_std=True)
        return fresh[int(np.argmin(loss - oracle.beta * spread))]

    # What a Keras Tuner calls

    def create_trial(self, tuner_id: str) -> Trial:
        with self._lock:
            recent = [spec for spec, at in self._handed_out.items() if time.monotonic() - at < GRACE_SECONDS]
            due = self.due(recent)
            spec = next((spec for spec in due if spec not in recent and not self._is_claimed(spec)), None)
            if spec is None:
                return Trial(keras_tuner.HyperParameters(), "none", TrialStatus.IDLE if due else TrialStatus.STOPPED)
            self._handed_out[spec] = time.monotonic()
            return self.get_trial(spec.id)

    def get_trial(self, trial_id: str) -> Trial:
        if trial_id in self.trials:
            return self.trials[trial_id]
        return Trial(with_values(self.hyperparameters, self.points[TrialSpec.parse(trial_id).point].values), trial_id)

    def update_trial(self, trial_id: str, metrics: Mapping[str, float], step: int = 0) -> Trial:
        """Bring the point's trial up to date from the search's folder, which has more than `metrics`."""
        point = self.points[TrialSpec.parse(trial_id).point]
        with self._lock:
            self.add(self.store.row(point))
            return self.trials.get(point.name) or self.get_trial(trial_id)

    def end_trial(self, trial: Trial) -> None:
        spec = TrialSpec.parse(trial.trial_id)
        with self._lock:
            self._handed_out.pop(spec, None)
            if spec.point in self.trials:
                self.save([self.trials[spec.point]])

    def _is_claimed(self, spec: TrialSpec) -> bool:
        try:
            with locked(self.store.claim_folder(spec)):
                return False
        except Busy:
            return True


@contextmanager
def oracle_server(oracle: keras_tuner.Oracle, host: str, port: str) -> Iterator[None]:
    """Serve the Oracle to the workers of a cluster over gRPC."""
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    add_oracle_service(oracle, server)
    try:
        server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise UserError(f"The chief can't listen on {host}:{port}. Set KERASTUNER_ORACLE_IP and _PORT.") from None
    server.start()
    try:
        yield
    finally:
        server.stop(1).wait()
