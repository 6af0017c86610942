"""A process that imports a module once, and forks a new child to run its `main` for each request.

multiprocessing's own fork server won't do for a library: it is one for the whole process, with one environment and
one list of modules to preload, and its children run the user's main script again.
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
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from keras_resnet.errors import UserError
from keras_resnet.runtime import processes
from keras_resnet.runtime.private import backend_has_started
from keras_resnet.runtime.processes import keep_freed_memory, load_backend_quietly, without_native_logs

# Windows has no fork, and macOS's system libraries don't survive one.
CAN_FORK = sys.platform == "linux" and hasattr(os, "fork")
POLL_SECONDS = 0.05


class ForkServer:
    """The caller's end. The server starts with the first request, and again if it has died."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self.module, self.environment = module, environment or {}
        self.process: Any = None

    def start(self) -> None:
        if self.process is None or self.process.poll() is not None:
            command, environment = processes.command(__name__, self.module), processes.environment(**self.environment)
            self.process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def run(self, arguments: list[Any], should_stop: Callable[[], bool], *, more: bool = False) -> int | None:
        """Wait for a child, and give its exit status, or None if it was stopped.

        Without forks a server does one request. If `more` will follow, the next server then loads meanwhile.
        """
        self.start()
        process, reply = self.process, list[bytes]()
        if more and not CAN_FORK:
            self.process = None
            self.start()
        # Only a thread can wait for a pipe with a timeout on every system.
        reader = threading.Thread(target=lambda: reply.append(process.stdout.readline()), daemon=True)
        reader.start()
        try:
            with suppress(OSError):
                process.stdin.write(f"{json.dumps(arguments)}\n".encode())
            while reader.is_alive() and not should_stop():
                reader.join(POLL_SECONDS)
        finally:
            # There is no reply from a server that was killed, or that had to do the work itself.
            if (stopped := not reply) or not reply[0]:
                # A child takes the pipe's end as the sign to save its step and end.
                process.stdin.close()
                reader.join()
                _end(process, kill=stopped)
        return None if stopped else int(reply[0] or process.returncode)

    def close(self) -> None:
        """Between requests the server has nothing to save, and it may still be importing."""
        if self.process:
            _end(self.process, kill=True)


def _end(process: "subprocess.Popen[bytes]", *, kill: bool) -> None:
    # Leaving the block closes the pipes, and waits.
    with process:
        if kill:
            process.kill()


# The servers of `started_early`, by their module.
early_servers: dict[str, ForkServer] = {}


@contextmanager
def started_early(module: str) -> Iterator[None]:
    """Have a server load while this process does the same."""
    server = early_servers[module] = ForkServer(module)
    server.start()
    try:
        yield
    finally:
        early_servers.pop(module).close()


def _serve(name: str) -> NoReturn:
    # Ctrl-C reaches the whole process group. The caller and the child act on it.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Move the pipes to where no library reads or prints. A child keeps them open, so it can outlive its server.
    requests, replies = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    main = _preload(name)

    def stop_with_caller() -> None:
        # The caller sends nothing while a child works, so this returns when it closes the pipe or ends in any way.
        requests.read(1)
        signal.raise_signal(signal.SIGTERM)

    def child(request: bytes) -> NoReturn:
        signal.signal(signal.SIGINT, on_interrupt)
        threading.Thread(target=stop_with_caller, daemon=True).start()
        _exit(main(*json.loads(request)))

    while request := requests.readline():
        # No fork keeps a started backend's threads and GPUs.
        if not CAN_FORK or backend_has_started():
            child(request)
        process = multiprocessing.get_context("fork").Process(target=child, args=[request])
        process.start()
        process.join()
        with suppress(BrokenPipeError):
            replies.write(b"%d\n" % (process.exitcode or 0))
        process.close()
    _exit(0)


def _preload(name: str) -> Callable[..., int]:
    """Import the module, and those of its `PRELOADED` that are installed. A child would import the rest anew."""
    keep_freed_memory()
    load_backend_quietly(start=False)
    module = import_module(name)
    for other in module.PRELOADED:
        with suppress(ImportError), without_native_logs():
            import_module(other)
    # A collection in a child would write to every object, and so copy the pages that it shares.
    gc.freeze()
    return module.main


def _exit(status: int) -> NoReturn:
    """All is on disk, and tearing the backend down takes a second."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    try:
        _serve(sys.argv[1])
    except UserError:
        # The backend is missing, which the caller finds too, and reports.
        sys.exit(1)
