"""Tuners that take trials from the Oracle and run each in a child process."""

import math
import os
import signal
import threading
import time
from contextlib import suppress
from unittest import mock

import grpc
import keras_tuner
from keras_tuner.engine.trial import Trial

from keras_resnet.config.search import TrialResult
from keras_resnet.console import note
from keras_resnet.errors import Busy
from keras_resnet.files import locked
from keras_resnet.runtime.gpus import worker_environments
from keras_resnet.search import child
from keras_resnet.search.launcher import ATTEMPTS, Launcher, describe_crash
from keras_resnet.search.oracle import ADDRESS_VARIABLES, StatelessOracle, chief_address, cluster_role
from keras_resnet.search.store import TrialSpec

POLL_SECONDS = 0.5


class _Closed(keras_tuner.errors.FatalError):
    """Leave the tuner's loop."""


class Worker(keras_tuner.Tuner):
    def __init__(self, oracle: StatelessOracle, launcher: Launcher, name: str, environment: dict[str, str]) -> None:
        # Keras Tuner takes the chief's address from the environment, and only while a tuner is made.
        address = dict(zip(ADDRESS_VARIABLES, chief_address(), strict=True)) if cluster_role() else {}
        with mock.patch.dict(os.environ, address):
            super().__init__(oracle, directory=str(launcher.cache), project_name="tuner", tuner_id=name)
        self.launcher, self.store, self.environment = launcher, launcher.store, environment
        self.strategy = oracle.strategy
        self.idle = self.busy = False
        self.error: Exception | None = None

    def work(self) -> None:
        while True:
            try:
                return self.search()
            except grpc.RpcError:
                note("The chief doesn't answer. Waiting for it.")
            except _Closed:
                return
            except Exception as error:
                return self._stop_search(error)

    def _stop_search(self, error: Exception) -> None:
        self.error = error
        self.launcher.stopping.set()

    def pre_create_trial(self) -> None:
        if self.launcher.stopping.wait(POLL_SECONDS if self.idle else 0) or self.store.read().status != "running":
            raise _Closed
        self.idle = True

    def run_trial(self, trial: Trial) -> float:
        spec, self.idle, self.busy = TrialSpec.parse(trial.trial_id), False, True
        try:
            with suppress(Busy), locked(self.store.claim_folder(spec), wait_seconds=1):
                self._run_with_retries(spec)
        except Exception as error:
            self._stop_search(error)
        finally:
            self.busy = False
        result = self.store.result(spec)
        return result.val_score if result and not result.failure else math.nan

    def _run_with_retries(self, spec: TrialSpec) -> None:
        deadline = self.store.read().deadline
        for attempt in range(1, ATTEMPTS + 1):
            if self.store.result(spec):
                break
            done, total = self.strategy.progress()
            part = "" if spec.percent == 100 else f", to {spec.percent}% of its schedule"
            # Trials that fit only a head are not repeated.
            limit = "at most " if self.strategy.settings.repeats > 1 else ""
            note(f"Trial {spec.run}{part} ({done} of {limit}{total} done):")
            status = self.launcher.run(spec.id, deadline, **self.environment)
            if status in (child.STOPPED, -signal.SIGTERM, -signal.SIGINT):
                return
            if attempt == ATTEMPTS and not self.store.result(spec):
                TrialResult(failure=describe_crash(status), transient=True).write(self.store.result_file(spec))
        if (result := self.store.result(spec)) and result.failure:
            note(f"Trial {spec.run} failed. {result.failure}")

    def save(self) -> None:
        """The search's folder has all there is to keep."""


def run_workers(oracle: StatelessOracle, launcher: Launcher, count: int, name: str) -> None:
    if count > 1:
        # These workers have environments of their own, and no use for the server that measured the networks.
        launcher.close_idle_servers()
    workers = [Worker(oracle, launcher, f"{name}-{n}", own) for n, own in enumerate(worker_environments(count))]
    # Daemons, because a call to a chief that is gone can't be cancelled.
    threads = [threading.Thread(target=worker.work, daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads) and launcher.store.read().status == "running":
            time.sleep(POLL_SECONDS / 2)
    finally:
        launcher.stopping.set()
        while any(worker.busy for worker in workers):
            time.sleep(0.05)
    for worker in workers:
        if worker.error:
            raise worker.error
