"""Run a trial or the winner, or measure the networks' costs, in a child process."""

import errno
import math
import os
import pickle
import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from keras_resnet.config.search import Cost, Fallible
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.runs import WINNER, Run
from keras_resnet.runtime import processes
from keras_resnet.runtime.gpus import find_gpus
from keras_resnet.search import child
from keras_resnet.search.space import Point, Space
from keras_resnet.search.store import SearchStore
from keras_resnet.search.winner import finish_winner

# A trial whose process dies goes on from its checkpoint. After this many crashes it is recorded as failed.
ATTEMPTS = 3


@dataclass
class Launcher:
    """Starts child processes on data that was prepared once."""

    space: Space
    store: SearchStore
    cache: Path
    stopping: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.cache.mkdir(parents=True, exist_ok=True)
        with (self.cache / "space.pickle").open("wb") as file:
            pickle.dump(self.space, file, protocol=5)

    def run(self, work: str, deadline: float | None = None, **environment: str) -> int:
        """Wait for a child to do `work`, such as a trial's id, and give its exit status."""
        command = processes.command(child.__name__, self.cache / "space.pickle", self.store.folder, work)
        # The child watches its standard input, which closes when this process ends in any way.
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=processes.environment(**environment)) as process:
            while process.poll() is None and not (self.stopping.wait(0.05) or time.time() >= (deadline or math.inf)):
                pass
            stopped = process.returncode is None
        if process.returncode == child.DISK_FULL:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.store.folder))
        return child.STOPPED if stopped else process.returncode

    def measure_costs(self, work: str = child.COSTS) -> None:
        """Before any trial runs, so that nothing disturbs the timing."""
        crashes: dict[str, int] = {}
        while self._unmeasured():
            note("Measuring each network's size and serving latency.")
            status = self.run(work)
            for point in self._unmeasured()[:1]:
                crashes[point.name] = crashes.get(point.name, 0) + 1
                if crashes[point.name] == ATTEMPTS:
                    Cost(failure=describe_crash(status), transient=True).write(self.store.cost_file(point))

    def finish_winner(self, name: str) -> Run:
        note(f"Finishing the winner, {name}:")
        # A process never gives GPU memory back, and the caller's next search would lack it.
        if find_gpus():
            self._finish_in_child(name)
        else:
            finish_winner(self.space, self.store, name)
        return Run.open(self.store.folder / WINNER)

    def _finish_in_child(self, name: str) -> None:
        self.stopping.clear()
        failure = self.cache / child.WINNER_FAILURE
        failure.unlink(missing_ok=True)
        for _ in range(ATTEMPTS):
            if (status := self.run(child.WINNER_PREFIX + name)) == 0:
                break
        if status or failure.exists():
            cause = describe_crash(status) if status else Fallible.read(failure).failure
            raise UserError(f"The winner, {name}, could not be finished. {cause}")

    def _unmeasured(self) -> list[Point]:
        return [point for point in self.space.points if not self.store.cost(point)]


def describe_crash(status: int) -> str:
    if status == -signal.SIGKILL:
        return f"Its process was killed {ATTEMPTS} times, which most often means that it ran out of memory."
    return f"Its process crashed {ATTEMPTS} times ({signal.strsignal(-status) if status < 0 else f'status {status}'})."
