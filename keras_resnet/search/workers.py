"""Tuners that take tasks from the Oracle and run each in a process of its own."""

import errno
import math
import os
import pickle
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import keras_tuner
from keras_tuner.engine.trial import Trial

from keras_resnet import processes
from keras_resnet.config.search import Cost, Outcome
from keras_resnet.console import note
from keras_resnet.errors import Busy
from keras_resnet.files import locked
from keras_resnet.search import child
from keras_resnet.search.ledger import Ledger, Task
from keras_resnet.search.oracle import LedgerOracle
from keras_resnet.search.space import Point, Space

# A trial whose process dies goes on from its checkpoint. After this many deaths, the fault is its own.
ATTEMPTS = 3
POLL_SECONDS = 0.5


@dataclass
class Launcher:
    """Starts child processes on data that was prepared once."""

    space: Space
    ledger: Ledger
    cache: Path
    stopping: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.cache.mkdir(parents=True, exist_ok=True)
        with (self.cache / "space.pickle").open("wb") as file:
            pickle.dump(self.space, file, protocol=5)

    def run(self, work: str, deadline: float | None = None, **environment: str) -> int:
        command = processes.command(child.__name__, self.cache / "space.pickle", self.ledger.folder, work)
        # The child watches its standard input, which closes when this process ends in any way.
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=processes.environment(**environment)) as process:
            while process.poll() is None and not (self.stopping.wait(0.05) or time.time() >= (deadline or math.inf)):
                pass
            stopped = process.returncode is None
        if process.returncode == child.DISK_FULL:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.ledger.folder))
        return child.STOPPED if stopped else process.returncode

    def price(self, work: str = child.PRICE) -> None:
        """Before any trial runs, so that nothing disturbs the timing."""
        deaths: dict[str, int] = {}
        while self._unpriced():
            note("Measuring each network's size and serving latency.")
            status = self.run(work)
            for point in self._unpriced()[:1]:
                deaths[point.name] = deaths.get(point.name, 0) + 1
                if deaths[point.name] == ATTEMPTS:
                    Cost(failure=_cause(status)).write(self.ledger.cost_file(point))

    def _unpriced(self) -> list[Point]:
        return [point for point in self.space.points if not self.ledger.cost(point)]


def _cause(status: int) -> str:
    if status == -signal.SIGKILL:
        return f"Its process was killed {ATTEMPTS} times, which most often means that it ran out of memory."
    return f"Its process crashed {ATTEMPTS} times ({signal.strsignal(-status) if status < 0 else f'status {status}'})."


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
                Outcome(failure=_cause(status)).write(self.ledger.outcome_file(task))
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


def environments(count: int) -> list[dict[str, str]]:
    """Each worker's share of this machine."""
    gpus = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name not in ("", "-1")]
    if "CUDA_VISIBLE_DEVICES" not in os.environ and shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        gpus = [str(number) for number in range(sum(line.startswith("GPU") for line in listing.splitlines()))]
    if count == 1:
        return [{}]
    if not gpus:
        return [{"TF_NUM_INTRAOP_THREADS": str(max(1, (os.cpu_count() or 1) // count))}] * count
    # Workers may share a card, so none takes all its memory.
    growing = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return [{"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)], **growing} for number in range(count)]
