"""Oracles whose only state is the search's folder. Keras Tuner's own lose or repeat trials when they resume."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_resnet.errors import UserError
from keras_resnet.runtime.private import add_oracle_service
from keras_resnet.search.results import Row, point_row, ranked
from keras_resnet.search.store import SearchStore, TrialSpec
from keras_resnet.search.strategy import Strategy
from keras_resnet.search.trials import PROJECT, as_trial, search_space, with_values, write_project

# A worker has this long to lock the trial that it was given. Then another worker may get it.
GRACE_SECONDS = 10
ADDRESS_VARIABLES = ("KERASTUNER_ORACLE_IP", "KERASTUNER_ORACLE_PORT")


def cluster_role() -> str | None:
    """The id "chief", a worker's id, or None outside a distributed search."""
    return os.environ.get("KERASTUNER_TUNER_ID")


def chief_address() -> tuple[str, str]:
    return os.environ.get(ADDRESS_VARIABLES[0], "127.0.0.1"), os.environ.get(ADDRESS_VARIABLES[1], "8000")


class ResultsOracle(keras_tuner.Oracle):
    """Holds a trial for each point that has a result, and ranks them as the search does."""

    def __init__(
        self, space: keras_tuner.HyperParameters, key: str, store: SearchStore, winner: str | None = None
    ) -> None:
        # Without a seed, Keras Tuner would draw one from the caller's random state.
        super().__init__(keras_tuner.Objective(key, "max"), hyperparameters=space, seed=1)
        self.store, self.winner = store, winner
        self.rows: dict[str, Row] = {}

    def add(self, row: Row) -> None:
        if row["status"] != "not_tried":
            self.rows[row["name"]] = row
            self.trials[row["name"]] = as_trial(row, self.hyperparameters, self.objective.name, self.store)
            self.start_order, self.end_order = list(self.trials), list(self.trials)

    def get_best_trials(self, num_trials: int = 1) -> list[Trial]:
        """The winner first. Keras Tuner's own would fill the list up with failed trials."""
        names = [row["name"] for row in ranked(list(self.rows.values()), self.objective.name)]
        return [self.trials[name] for name in sorted(names, key=lambda name: name != self.winner)[:num_trials]]

    def save(self) -> None:
        write_project(self.store.folder / PROJECT, self, list(self.trials.values()))


class StatelessOracle(ResultsOracle):
    """Hands out the work that is due. Its id names a point, a seed and how far to train: see `TrialSpec`."""

    def __init__(self, strategy: Strategy, store: SearchStore, key: str) -> None:
        super().__init__(search_space(point.values for point in strategy.points), key, store)
        self.strategy, self.points = strategy, {point.name: point for point in strategy.points}
        self.handed_out: dict[TrialSpec, float] = {}
        # `keras_tuner.synchronized` keeps its lock after an error, such as a full disk.
        self._lock = threading.RLock()

    def out_of_time(self) -> bool:
        deadline = self.store.read().deadline
        return deadline is not None and time.time() >= deadline

    def is_over(self) -> bool:
        return self.out_of_time() or not self.strategy.due()

    def create_trial(self, tuner_id: str) -> Trial:
        with self._lock:
            recent = [spec for spec, at in self.handed_out.items() if time.monotonic() - at < GRACE_SECONDS]
            due = [] if self.out_of_time() else self.strategy.due(recent)
            spec = next((spec for spec in due if spec not in recent and not self.store.is_claimed(spec)), None)
            if spec is None:
                return Trial(keras_tuner.HyperParameters(), "none", TrialStatus.IDLE if due else TrialStatus.STOPPED)
            self.handed_out[spec] = time.monotonic()
            return self.get_trial(spec.id)

    def get_trial(self, trial_id: str) -> Trial:
        if trial_id in self.trials:
            return self.trials[trial_id]
        point = self.points[TrialSpec.parse(trial_id).point]
        return Trial(with_values(self.hyperparameters, point.values), trial_id)

    def update_trial(self, trial_id: str, metrics: Mapping[str, float], step: int = 0) -> Trial:
        """Bring the point's trial up to date from the search's folder, which has more than `metrics`."""
        point = self.points[TrialSpec.parse(trial_id).point]
        with self._lock:
            self.add(point_row(point, self.strategy.settings, self.store, self.objective.name))
            return self.trials.get(point.name) or self.get_trial(trial_id)

    def end_trial(self, trial: Trial) -> None:
        spec = TrialSpec.parse(trial.trial_id)
        with self._lock:
            self.handed_out.pop(spec, None)
            if spec.point in self.trials:
                write_project(self.store.folder / PROJECT, self, [self.trials[spec.point]])


@contextmanager
def oracle_server(oracle: StatelessOracle, host: str, port: str) -> Iterator[Any]:
    """Serve the Oracle to the workers of a cluster over gRPC."""
    import grpc

    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    add_oracle_service(oracle, server)
    try:
        server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise UserError(f"The chief can't listen on {host}:{port}. Set KERASTUNER_ORACLE_IP and _PORT.") from None
    server.start()
    try:
        yield server
    finally:
        server.stop(1).wait()
