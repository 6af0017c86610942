"""An Oracle whose only state is the search's folder. Keras Tuner's own lose or repeat trials when they resume."""

import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_resnet.errors import UserError
from keras_resnet.runtime.private import add_oracle_service
from keras_resnet.search.store import SearchStore, TrialSpec
from keras_resnet.search.strategy import Strategy

OBJECTIVE = keras_tuner.Objective("val_score", "max")
# A worker has this long to lock the trial that it was given. Then another worker may get it.
GRACE_SECONDS = 10
ADDRESS_VARIABLES = ("KERASTUNER_ORACLE_IP", "KERASTUNER_ORACLE_PORT")


def cluster_role() -> str | None:
    """The id "chief", a worker's id, or None outside a distributed search."""
    return os.environ.get("KERASTUNER_TUNER_ID")


def chief_address() -> tuple[str, str]:
    return os.environ.get(ADDRESS_VARIABLES[0], "127.0.0.1"), os.environ.get(ADDRESS_VARIABLES[1], "8000")


class StatelessOracle(keras_tuner.Oracle):
    def __init__(self, strategy: Strategy, store: SearchStore) -> None:
        super().__init__(OBJECTIVE)
        self.strategy, self.store = strategy, store
        self.handed_out: dict[TrialSpec, float] = {}

    def out_of_time(self) -> bool:
        deadline = self.store.read().deadline
        return deadline is not None and time.time() >= deadline

    def is_over(self) -> bool:
        return self.out_of_time() or not self.strategy.due()

    @keras_tuner.synchronized
    def create_trial(self, tuner_id: str) -> Trial:
        recent = [spec for spec, at in self.handed_out.items() if time.monotonic() - at < GRACE_SECONDS]
        due = [] if self.out_of_time() else self.strategy.due(recent)
        spec = next((spec for spec in due if spec not in recent and not self.store.is_claimed(spec)), None)
        if spec is None:
            return Trial(keras_tuner.HyperParameters(), "none", TrialStatus.IDLE if due else TrialStatus.STOPPED)
        self.handed_out[spec] = time.monotonic()
        return self.get_trial(spec.id)

    def get_trial(self, trial_id: str) -> Trial:
        (point,) = (point for point in self.strategy.points if point.name == TrialSpec.parse(trial_id).point)
        values = keras_tuner.HyperParameters()
        for name, value in point.values.items():
            values.Fixed(name, value)
        return Trial(values, trial_id)

    def update_trial(self, trial_id: str, metrics: Mapping[str, float], step: int = 0) -> Trial:
        """The worker has put the result in the search's folder already."""
        return self.get_trial(trial_id)

    @keras_tuner.synchronized
    def end_trial(self, trial: Trial) -> None:
        self.handed_out.pop(TrialSpec.parse(trial.trial_id), None)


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
