"""Run a trial, or price the networks, in a child process."""

import errno
import math
import os
import pickle
import shutil
import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from keras_resnet import processes
from keras_resnet.config.search import Cost
from keras_resnet.console import note
from keras_resnet.data.parallel import CORES
from keras_resnet.search import child
from keras_resnet.search.ledger import Ledger
from keras_resnet.search.space import Point, Space

# A trial whose process dies goes on from its checkpoint. After this many deaths, the fault is its own.
ATTEMPTS = 3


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
                    Cost(failure=cause_of_death(status)).write(self.ledger.cost_file(point))

    def _unpriced(self) -> list[Point]:
        return [point for point in self.space.points if not self.ledger.cost(point)]


def cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return f"Its process was killed {ATTEMPTS} times, which most often means that it ran out of memory."
    return f"Its process crashed {ATTEMPTS} times ({signal.strsignal(-status) if status < 0 else f'status {status}'})."


def environments(count: int) -> list[dict[str, str]]:
    """Each worker's share of this machine."""
    gpus = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name not in ("", "-1")]
    if "CUDA_VISIBLE_DEVICES" not in os.environ and shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        gpus = [str(number) for number in range(sum(line.startswith("GPU") for line in listing.splitlines()))]
    if count == 1:
        return [{}]
    if not gpus:
        return [{"TF_NUM_INTRAOP_THREADS": str(max(1, CORES // count))}] * count
    # Workers may share a card, so none takes all its memory.
    growing = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return [{"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)], **growing} for number in range(count)]
