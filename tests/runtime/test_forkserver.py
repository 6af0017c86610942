"""Real processes, with a module that loads at once in the libraries' place."""

import os
import signal
import sys

import psutil
import pytest

from keras_resnet.runtime import forkserver
from tests.helpers import python, start, wait_until

MODULE = """
import os, signal, sys, time
from pathlib import Path

PRELOADED, seen = ["not_installed"], []
if os.environ.get("NO_FORK"):
    sys.modules["__main__"].CAN_FORK = False

def main(action, file):
    seen.append(action)
    print("A library prints.")
    signal.signal(signal.SIGTERM, lambda *_: (Path(file).write_text("saved"), os._exit(75)))
    Path(file).write_text(f"{os.getpid()} {len(seen)}")
    for step in range(3000 if action == "wait" else 0):
        time.sleep(0.01)
    if action == "kill itself":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "kill its server":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(0.2)
        Path(file).write_text("finished")
    return 3
"""
pytestmark = pytest.mark.skipif(not forkserver.CAN_FORK, reason="needs fork")


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    # With any level but 3, the server leaves loading Keras to the module.
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")
    (tmp_path / "naïve\nname").touch()
    return tmp_path / "naïve\nname"


@pytest.fixture
def server(file):
    started = forkserver.ForkServer("served")
    yield started
    started.close()


def run(server, action, file):
    return server.run([action, str(file)], lambda: action == "wait" and bool(file.read_text()))


def is_gone(process):
    return process.poll() is not None


def test_each_request_gets_a_new_child_whose_state_and_crash_end_with_it(server, file):
    found = [(run(server, action, file), *file.read_text().split()) for action in ("end", "kill itself", "end")]
    statuses, processes, requests_seen = zip(*found, strict=True)
    assert (statuses, len(set(processes)), set(requests_seen)) == ((3, -9, 3), 3, {"1"})
    # Ctrl-C is for the caller and the child.
    server.process.send_signal(signal.SIGINT)
    assert run(server, "end", file) == 3


def test_a_stopped_child_saves_first(server, file):
    assert (run(server, "wait", file), file.read_text(), is_gone(server.process)) == (None, "saved", True)
    assert run(server, "end", file) == 3


def test_a_child_outlives_its_server_and_is_waited_for(server, file):
    assert (run(server, "kill its server", file), file.read_text(), is_gone(server.process)) == (-9, "finished", True)


def test_without_fork_a_server_does_one_request_itself_while_the_next_loads(file, monkeypatch):
    monkeypatch.setattr(forkserver, "CAN_FORK", False)
    server, before = forkserver.ForkServer("served", {"NO_FORK": "1"}), set(psutil.Process().children())
    assert server.run(["end", str(file)], bool, more=True) == 3
    (waiting,) = set(psutil.Process().children()) - before
    assert (run(server, "end", file), file.read_text()) == (3, f"{waiting.pid} 1")
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("backend", "look"),
    [
        ("tensorflow", "import tensorflow as tf; tf.config.list_physical_devices()"),
        ("jax", "import jax; jax.devices()"),
    ],
)
def test_loading_what_trials_need_does_not_start_the_backend(backend, look):
    code = "from keras_resnet.runtime import forkserver; forkserver._preload('keras_resnet.search.trial')"
    state = "print(forkserver.backend_has_started())"
    assert python(f"{code}; {state}; {look}; {state}", KERAS_BACKEND=backend).split() == ["False", "True"]


def test_server_and_child_end_with_a_killed_caller(file):
    code = "import sys; from keras_resnet.runtime.forkserver import *; ForkServer('served').run(sys.argv[1:], bool)"
    caller = start("-c", code, "wait", file, module=None, PYTHONPATH=os.pathsep.join([str(file.parent), *sys.path]))
    wait_until(file.read_text, caller)
    caller.kill()
    # Both hold the caller's standard error open for as long as they live.
    assert "Traceback" not in caller.communicate(timeout=30)[1]
    assert file.read_text() == "saved"


def test_an_early_server_ends_with_its_block(file):
    with forkserver.started_early("served"):
        early = forkserver.early_servers["served"].process
        assert not is_gone(early)
    assert is_gone(early) and not forkserver.early_servers
