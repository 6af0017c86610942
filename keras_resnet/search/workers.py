"""Tuners that take tasks from the Oracle and see each through."""

import math
import signal
import threading
import time
from contextlib import suppress

import grpc
import keras_tuner
from keras_tuner.engine.trial import Trial

from keras_resnet.config.search import Outcome
from keras_resnet.console import note
from keras_resnet.errors import Busy
from keras_resnet.files import locked
from keras_resnet.search import child
from keras_resnet.search.launcher import ATTEMPTS, Launcher, cause_of_death, environments
from keras_resnet.search.ledger import Task
from keras_resnet.search.oracle import LedgerOracle

POLL_SECONDS = 0.5


class _Closed(keras_tuner.errors.FatalError):
    """Leave the tuner's loop."""


class Worker(keras_tuner.Tuner):
    def __init__(self, oracle: LedgerOracle, launcher: Launcher, name: str, environment: dict[str, str]) -> None:
        super().__init__(oracle, directory=str(launcher.cache), project_name="tuner", tuner_id=name)
        self.launcher, self.ledger, self.environment = launcher, launcher.ledger, environment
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
                return self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.error = error
        self.launcher.stopping.set()

    def pre_create_trial(self) -> None:
        if self.launcher.stopping.wait(POLL_SECONDS if self.idle else 0) or self.ledger.read().status != "running":
            raise _Closed
        self.idle = True

    def run_trial(self, trial: Trial) -> float:
        task, self.idle, self.busy = Task.parse(trial.trial_id), False, True
        try:
            with suppress(Busy), locked(self.ledger.claim_folder(task), wait_seconds=1):
                self._see_through(task)
        except Exception as error:
            self._give_up(error)
        finally:
            self.busy = False
        outcome = self.ledger.outcome(task)
        return outcome.val_top1 if outcome and not outcome.failure else math.nan

    def _see_through(self, task: Task) -> None:
        deadline = self.ledger.read().deadline
        for attempt in range(1, ATTEMPTS + 1):
            if self.ledger.outcome(task):
                break
            note(f"Trial {task.run}{'' if task.percent == 100 else f', to {task.percent}% of its schedule'}:")
            status = self.launcher.run(task.id, deadline, **self.environment)
            if status in (child.STOPPED, -signal.SIGTERM, -signal.SIGINT):
                return
            if attempt == ATTEMPTS and not self.ledger.outcome(task):
                Outcome(failure=cause_of_death(status)).write(self.ledger.outcome_file(task))
        if (outcome := self.ledger.outcome(task)) and outcome.failure:
            note(f"Trial {task.run} failed. {outcome.failure}")

    def save(self) -> None:
        """The ledger has all there is to keep."""


def run_workers(oracle: LedgerOracle, launcher: Launcher, count: int, name: str) -> None:
    workers = [Worker(oracle, launcher, f"{name}-{n}", own) for n, own in enumerate(environments(count))]
    # Daemons, because a call to a chief that is gone can't be cancelled.
    threads = [threading.Thread(target=worker.work, daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads) and launcher.ledger.read().status == "running":
            time.sleep(POLL_SECONDS / 2)
    finally:
        launcher.stopping.set()
        while any(worker.busy for worker in workers):
            time.sleep(0.05)
    for worker in workers:
        if worker.error:
            raise worker.error
