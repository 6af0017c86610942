"""A process that imports the libraries once, and forks a new child for each request.

multiprocessing's own fork server won't do for a library: it is one for the whole process, with one environment, and its
children run the user's main script again.
"""

import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from keras_resnet.runtime import processes

# Windows has no fork, and macOS's system libraries don't survive one.
CAN_FORK = sys.platform == "linux" and hasattr(os, "fork")
POLL_SECONDS = 0.05


class ForkServer:
    """The caller's end. `module` calls `serve`, and starts to load at once."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen(processes.command(module), env=processes.environment(**environment), **pipes)
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def run(self, arguments: list[str], should_stop: Callable[[], bool]) -> int | None:
        """Wait for a child, and give its exit status. None if it was stopped, which also ends the server."""
        reply: list[bytes] = []
        # Only a thread can wait for a pipe with a timeout on every system.
        reader = threading.Thread(target=lambda: reply.append(self.replies.readline()), daemon=True)
        reader.start()
        try:
            with suppress(OSError):
                self.requests.write(f"{json.dumps(arguments)}\n".encode())
            while reader.is_alive() and not should_stop():
                reader.join(POLL_SECONDS)
        finally:
            if stopped := not reply:
                # The child takes this as the sign to save its step and end.
                self.requests.close()
                reader.join()
                self.close()
        # There is no reply from a server that was killed, or that had to do the work itself.
        return None if stopped else int(reply[0]) if reply[0] else self.process.wait()

    def close(self) -> None:
        """Between requests the server has nothing to save, and it may still be importing."""
        self.process.kill()
        self.process.wait()
        self.requests.close()
        self.replies.close()


_started_early: dict[str, ForkServer] = {}


@contextmanager
def started_early(module: str) -> Iterator[None]:
    """Have a server load while this process does the same. `start` hands it out."""
    _started_early[module] = ForkServer(module, {})
    try:
        yield
    finally:
        if unused := _started_early.pop(module, None):
            unused.close()


def start(module: str, environment: Mapping[str, str]) -> ForkServer:
    early = None if environment else _started_early.pop(module, None)
    return early or ForkServer(module, environment)


def serve(preload: Callable[[], bool], work: Callable[..., int]) -> NoReturn:
    """Run `work` on each request's arguments in a child, whose exit status it gives.

    `preload` says whether a fork is still safe after it. Without forks, this process does one request itself.
    """
    # Ctrl-C reaches the whole process group. The caller and the child act on it.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, replies = _take_standard_streams()
    forks = preload() and CAN_FORK
    # A collection in a child would write to every object, and so copy the pages that it shares.
    gc.freeze()

    def child(arguments: list[str]) -> NoReturn:
        signal.signal(signal.SIGINT, on_interrupt)
        threading.Thread(target=_stop_with_caller, args=[requests], daemon=True).start()
        _exit(work(*arguments))

    while request := requests.readline():
        if not forks:
            child(json.loads(request))
        process = multiprocessing.get_context("fork").Process(target=child, args=[json.loads(request)])
        process.start()
        process.join()
        with suppress(BrokenPipeError):
            replies.write(b"%d\n" % (process.exitcode or 0))
        process.close()
    _exit(0)


def _take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Move the pipes to where no library reads or prints. A child keeps them open, so it can outlive its server."""
    requests, replies = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return requests, replies


def _stop_with_caller(requests: IO[bytes]) -> None:
    """The caller sends nothing while a child works, so this read returns when it closes the pipe or ends in any way."""
    requests.read(1)
    signal.raise_signal(signal.SIGTERM)


def _exit(status: int) -> NoReturn:
    """All is on disk, and tearing the backend down takes a second."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
