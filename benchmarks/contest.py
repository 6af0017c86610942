"""Give each contestant a process of its own, and let them take turns, so that drift hits all alike."""

import inspect
import json
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parent.parent
# PyTorch is no dependency of the package, so it may live in another environment.
PEER_PYTHON = os.environ.get("PEER_PYTHON", sys.executable)

_prepared: list[Callable[[], Any]] = []


class Contestant:
    def __init__(self, *, peer: bool = False, onednn: bool = True) -> None:
        command = [PEER_PYTHON if peer else sys.executable, "-c", "from benchmarks.contest import serve; serve()"]
        environment = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "true", **os.environ}
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_ENABLE_ONEDNN_OPTS": str(int(onednn))}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, cwd=ROOT
        )

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        pickle.dump((_address(function), arguments), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def prepare(self, make: Callable[..., Callable[[], Any]], *arguments: Any) -> float:
        """Have `make` build the work to be timed. Give the seconds of its first call, which compiles."""
        return self.call(_prepare, _address(make), arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stdin.close()
        self.process.wait()


def take_turns(contestants: Mapping[str, Contestant], rounds: int, seconds: float) -> dict[str, float]:
    """Each contestant's median seconds per call."""
    times = [{name: each.call(_time, seconds) for name, each in contestants.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in contestants}


def _address(function: Callable[..., Any]) -> tuple[str, str]:
    return f"benchmarks.{Path(inspect.getfile(function)).stem}", function.__name__


def _find(address: tuple[str, str]) -> Any:
    return getattr(import_module(address[0]), address[1])


def _prepare(address: tuple[str, str], arguments: tuple[Any, ...]) -> float:
    _prepared[:] = [_find(address)(*arguments)]
    first = _time(0)
    _time(0)
    return first


def _time(seconds: float) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < seconds:
        _prepared[0]()
        calls += 1
    return (time.perf_counter() - start) / calls


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        address, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(_find(address)(*arguments), replies)
        replies.flush()


def ours(*arguments: Any) -> tuple[dict[str, Any], float, float]:
    """Run a `keras-resnet` command. Give its JSON result, its seconds and its peak memory in GB."""
    output, seconds, memory = timed_command([sys.executable, "-m", "keras_resnet", *arguments, "--json"])
    return json.loads(output), seconds, memory


def timed_command(command: list[Any]) -> tuple[str, float, float]:
    """Run a whole process. Give its standard output, its seconds and its peak memory in GB."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return output, time.perf_counter() - start, usage.ru_maxrss / 1e6
