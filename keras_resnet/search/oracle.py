"""An Oracle that keeps nothing of its own. The stock ones lose or repeat trials when they resume."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_resnet.errors import UserError
from keras_resnet.search.ledger import Ledger, Task
from keras_resnet.search.strategy import Strategy

OBJECTIVE = keras_tuner.Objective("val_top1", "max")
# How long a task is kept for the worker that was given it, until that worker holds its lock.
GRACE_SECONDS = 10


class LedgerOracle(keras_tuner.Oracle):
    def __init__(self, strategy: Strategy, ledger: Ledger) -> None:
        super().__init__(OBJECTIVE)
        self.strategy, self.ledger = strategy, ledger
        self.handed_out: dict[Task, float] = {}

    def out_of_time(self) -> bool:
        deadline = self.ledger.read().deadline
        return deadline is not None and time.time() >= deadline

    def is_over(self) -> bool:
        return self.out_of_time() or not self.strategy.due()

    @keras_tuner.synchronized
    def create_trial(self, tuner_id: str) -> Trial:
        recent = [task for task, at in self.handed_out.items() if time.monotonic() - at < GRACE_SECONDS]
        due = [] if self.out_of_time() else self.strategy.due(recent)
        task = next((task for task in due if task not in recent and not self.ledger.is_claimed(task)), None)
        if task is None:
            return Trial(keras_tuner.HyperParameters(), "none", TrialStatus.IDLE if due else TrialStatus.STOPPED)
        self.handed_out[task] = time.monotonic()
        return self.get_trial(task.id)

    def get_trial(self, trial_id: str) -> Trial:
        (point,) = (point for point in self.strategy.points if point.name == Task.parse(trial_id).point)
        values = keras_tuner.HyperParameters()
        for name, value in point.values.items():
            values.Fixed(name, value)
        return Trial(values, trial_id)

    def update_trial(self, trial_id: str, metrics: Mapping[str, float], step: int = 0) -> Trial:
        """The worker has put the outcome in the ledger already."""
        return self.get_trial(trial_id)

    @keras_tuner.synchronized
    def end_trial(self, trial: Trial) -> None:
        self.handed_out.pop(Task.parse(trial.trial_id), None)


@contextmanager
def serving(oracle: LedgerOracle, host: str, port: str) -> Iterator[Any]:
    """Keras Tuner's own gRPC service. Its `start_server` would wait for ever for a dead worker."""
    import grpc
    from keras_tuner.src import protos
    from keras_tuner.src.distribute.oracle_chief import OracleServicer

    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    protos.get_service_grpc().add_OracleServicer_to_server(OracleServicer(oracle), server)
    try:
        server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise UserError(f"The chief can't listen on {host}:{port}. Set KERASTUNER_ORACLE_IP and _PORT.") from None
    server.start()
    try:
        yield server
    finally:
        server.stop(1).wait()
