"""Take trials from the Oracle, run each in a child process, and try again if that dies."""

import errno
import math
import os
import pickle
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from unittest import mock

import grpc
import keras_tuner
from keras_tuner.engine.trial import Trial

from keras_resnet.config.search import Outcome
from keras_resnet.console import note
from keras_resnet.errors import Busy, UserError
from keras_resnet.files import locked
from keras_resnet.runtime.forkserver import ForkServer, early_servers
from keras_resnet.runtime.hardware import find_gpus, worker_environments
from keras_resnet.runtime.processes import KILLED
from keras_resnet.search import trial
from keras_resnet.search.oracle import SearchOracle
from keras_resnet.search.results import SearchStore, TrialSpec
from keras_resnet.search.space import Space

POLL_SECONDS = 0.5
# A trial whose process dies goes on from its checkpoint. After this many crashes it is recorded as failed.
ATTEMPTS = 3
DEFAULT_ADDRESS = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": "8000"}


def cluster_role() -> str | None:
    """The id "chief", a worker's id, or None outside a distributed search."""
    return os.environ.get("KERASTUNER_TUNER_ID")


def chief_address() -> dict[str, str]:
    return {variable: os.environ.get(variable, default) for variable, default in DEFAULT_ADDRESS.items()}


class Launcher:
    """Calls the functions of `trial` in child processes, on data that was prepared once."""

    def __init__(self, space: Space, store: SearchStore, cache: Path) -> None:
        self.space, self.store, self.cache = space, store, cache
        self.server = early_servers.get(trial.__name__) or ForkServer(trial.__name__)
        self.stopping = threading.Event()
        with (cache / "space.pickle").open("wb") as file:
            pickle.dump((space, store), file, protocol=5)

    def close(self) -> None:
        self.server.close()

    def call(self, function: Callable[..., None], *arguments: str | bool, server: ForkServer | None = None) -> int:
        """Give the child's exit status. Only a trial is held to the time budget."""
        is_trial = function is trial.train
        deadline = (is_trial and self.store.read().deadline) or math.inf
        status = (server or self.server).run(
            [str(self.cache / "space.pickle"), function.__name__, *arguments],
            lambda: is_trial and (self.stopping.is_set() or time.time() >= deadline),
            more=is_trial,
        )
        if status == trial.DISK_FULL:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.store.folder))
        return trial.STOPPED if status is None else status

    def measure(self, *, time_steps: bool = False) -> None:
        """Before any trial runs, so that nothing disturbs the timing."""
        files, crashes = [self.store.cost_file(point) for point in self.space.points], Counter[Path]()
        while not all(map(Path.exists, files)):
            note("Measuring each network's size and serving latency.")
            status = self.call(trial.measure, time_steps)
            if crashed := next((path for path in files if not path.exists()), None):
                crashes[crashed] += 1
                if crashes[crashed] == ATTEMPTS:
                    _crash(status).write(crashed)

    def finish_winner(self, name: str) -> None:
        note(f"Finishing the winner, {name}:")
        if not find_gpus():
            self.close()
            return trial.finish(self.space, self.store, name)
        # A process never gives GPU memory back, and the caller's next search would lack it.
        failure = self.cache / "winner-failure.json"
        failure.unlink(missing_ok=True)
        for _ in range(ATTEMPTS):
            if (status := self.call(trial.try_to_finish, name, str(failure))) == 0:
                break
        if status or failure.exists():
            cause = _crash(status) if status else Outcome.read(failure)
            raise UserError(f"The winner, {name}, could not be finished. {cause.failure}")

    def run_workers(self, oracle: SearchOracle, name: str) -> None:
        environments = worker_environments(self.store.settings.workers)
        if any(environments):
            # The libraries read the environment as they load, so each of these workers needs a server of its own.
            self.close()
        workers = [
            Worker(oracle, self, f"{name}-{number}", ForkServer(trial.__name__, own) if own else self.server)
            for number, own in enumerate(environments)
        ]
        # Daemons, because a call to a chief that is gone can't be cancelled.
        threads = [threading.Thread(target=worker.work, daemon=True) for worker in workers]
        try:
            for thread in threads:
                thread.start()
            while any(thread.is_alive() for thread in threads) and self.store.read().status == "running":
                time.sleep(POLL_SECONDS / 2)
        finally:
            self.stopping.set()
            for worker in workers:
                with worker.busy:
                    if worker.server is not self.server:
                        worker.server.close()
        if error := next((worker.error for worker in workers if worker.error), None):
            raise error


def _crash(status: int) -> Outcome:
    cause = signal.strsignal(-status) if status < 0 else f"status {status}"
    killed = f"Its process was killed {ATTEMPTS} times, which most often means that it ran out of memory."
    failure = killed if status == KILLED else f"Its process crashed {ATTEMPTS} times ({cause})."
    return Outcome(failure=failure, transient=True)


class _Closed(keras_tuner.errors.FatalError):
    """Leave the tuner's loop."""


class Worker(keras_tuner.Tuner):
    def __init__(self, oracle: SearchOracle, launcher: Launcher, name: str, server: ForkServer) -> None:
        # Keras Tuner takes the chief's address from the environment, and only while a tuner is made.
        with mock.patch.dict(os.environ, chief_address() if cluster_role() else {}):
            super().__init__(oracle, directory=str(launcher.cache), project_name="tuner", tuner_id=name)
        self.launcher, self.store, self.server, self.progress = launcher, launcher.store, server, oracle.progress
        self.idle, self.busy = False, threading.Lock()
        self.error: Exception | None = None

    def work(self) -> None:
        while not self.launcher.stopping.is_set():
            try:
                return self.search()
            except grpc.RpcError:
                note("The chief doesn't answer. Waiting for it.")
            except _Closed:
                return
            except Exception as error:
                self._stop_search(error)

    def _stop_search(self, error: Exception) -> None:
        self.error = error
        self.launcher.stopping.set()

    def pre_create_trial(self) -> None:
        if self.launcher.stopping.wait(POLL_SECONDS if self.idle else 0) or self.store.read().status != "running":
            raise _Closed
        self.idle = True

    def run_trial(self, trial: Trial) -> float:
        spec, self.idle = TrialSpec.parse(trial.trial_id), False
        try:
            with self.busy, suppress(Busy), locked(self.store.claim_folder(spec), wait_seconds=1):
                self._run_with_retries(spec)
        except Exception as error:
            # Keras Tuner would log it, and go on to the next trial.
            self._stop_search(error)
        result = self.store.result(spec)
        return result.val_score if result and not result.failure else math.nan

    def _run_with_retries(self, spec: TrialSpec) -> None:
        part = "" if spec.percent == 100 else f", to {spec.percent}% of its schedule"
        # Trials that fit only a head are not repeated.
        limit = "at most " if self.store.settings.repeats > 1 else ""
        for attempt in range(1, ATTEMPTS + 1):
            if self.store.result(spec) or self.launcher.stopping.is_set():
                break
            done, total = self.progress()
            note(f"Trial {spec.run}{part} ({done} of {limit}{total} done):")
            status = self.launcher.call(trial.train, spec.id, server=self.server)
            if status in (trial.STOPPED, -signal.SIGTERM, -signal.SIGINT):
                return
            if attempt == ATTEMPTS and not self.store.result(spec):
                _crash(status).write(self.store.result_file(spec))
        if (result := self.store.result(spec)) and result.failure:
            note(f"Trial {spec.run} failed. {result.failure}")

    def save(self) -> None:
        """The search's folder has all there is to keep."""
