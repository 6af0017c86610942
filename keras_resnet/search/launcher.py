"""Run a trial or the winner, or measure the networks' costs, in a child process."""

import errno
import math
import os
import pickle
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from keras_resnet.config.search import Cost, Fallible
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.runs import WINNER, Run
from keras_resnet.runtime import forkserver
from keras_resnet.runtime.forkserver import ForkServer
from keras_resnet.runtime.gpus import find_gpus
from keras_resnet.search import child
from keras_resnet.search.space import Point, Space
from keras_resnet.search.store import SearchStore
from keras_resnet.search.winner import finish_winner

# A trial whose process dies goes on from its checkpoint. After this many crashes it is recorded as failed.
ATTEMPTS = 3
# The status after SIGKILL, which Windows has no name for.
KILLED = -9


@dataclass
class Launcher:
    """Starts child processes on data that was prepared once. Its fork servers end with the `with` block."""

    space: Space
    store: SearchStore
    cache: Path
    stopping: threading.Event = field(default_factory=threading.Event)
    # By their environment, which the libraries read as they load. Each worker takes one for each trial.
    _idle: dict[frozenset[tuple[str, str]], list[ForkServer]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.cache.mkdir(parents=True, exist_ok=True)
        with (self.cache / "space.pickle").open("wb") as file:
            pickle.dump(self.space, file, protocol=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close_idle_servers()

    def close_idle_servers(self) -> None:
        for servers in self._idle.values():
            while servers:
                servers.pop().close()

    def run(self, work: str, deadline: float | None = None, **environment: str) -> int:
        """Wait for a child to do `work`, such as a trial's id, and give its exit status."""
        idle = self._idle.setdefault(frozenset(environment.items()), [])
        server = _take_living(idle) or forkserver.start(child.__name__, environment)
        if not forkserver.CAN_FORK and child.is_trial(work):
            # Each server does one trial, so the next one loads while this one trains.
            idle.append(forkserver.start(child.__name__, environment))
        arguments = [str(self.cache / "space.pickle"), str(self.store.folder), work]
        status = server.run(arguments, lambda: self.stopping.is_set() or time.time() >= (deadline or math.inf))
        idle.append(server)
        if status == child.DISK_FULL:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.store.folder))
        return child.STOPPED if status is None else status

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
            self.close_idle_servers()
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


def _take_living(idle: list[ForkServer]) -> ForkServer | None:
    """A server that ended while it was idle is no fault of the next trial."""
    # Workers share the list, so only `pop` can tell whether it is empty.
    with suppress(IndexError):
        while not (server := idle.pop()).alive:
            server.close()
        return server
    return None


def describe_crash(status: int) -> str:
    if status == KILLED:
        return f"Its process was killed {ATTEMPTS} times, which most often means that it ran out of memory."
    return f"Its process crashed {ATTEMPTS} times ({signal.strsignal(-status) if status < 0 else f'status {status}'})."
