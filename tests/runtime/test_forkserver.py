"""Real processes, with a module that loads at once in the libraries' place."""

import os
import signal
import sys

import psutil
import pytest

from keras_resnet.runtime import forkserver
from tests.helpers import start, wait_until

MODULE = """
import os, signal, sys, time
from pathlib import Path
from keras_resnet.runtime.forkserver import serve

seen = []

def work(action, file):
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

serve(lambda: not os.environ.get("STARTED"), work)
"""
pytestmark = pytest.mark.skipif(not forkserver.CAN_FORK, reason="needs fork")


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "naïve\nname").touch()
    return tmp_path / "naïve\nname"


@pytest.fixture
def server(file):
    started = forkserver.start("served", {})
    yield started
    started.close()


def run(server, action, file):
    return server.run([action, str(file)], lambda: action == "wait" and bool(file.read_text()))


def test_each_request_gets_a_new_child_whose_state_and_crash_end_with_it(server, file):
    found = [(run(server, action, file), *file.read_text().split()) for action in ("end", "kill itself", "end")]
    statuses, processes, requests_seen = zip(*found, strict=True)
    assert (statuses, len(set(processes)), set(requests_seen)) == ((3, -9, 3), 3, {"1"})
    # Ctrl-C is for the caller and the child.
    server.process.send_signal(signal.SIGINT)
    assert run(server, "end", file) == 3


def test_a_stopped_child_saves_first(server, file):
    assert (run(server, "wait", file), file.read_text(), server.alive) == (None, "saved", False)


def test_a_child_outlives_its_server_and_is_waited_for(server, file):
    assert (run(server, "kill its server", file), file.read_text(), server.alive) == (-9, "finished", False)


def test_a_server_that_must_not_fork_does_one_request_itself(file):
    server = forkserver.start("served", {"STARTED": "1"})
    assert (run(server, "end", file), file.read_text(), server.alive) == (3, f"{server.process.pid} 1", False)
    server.close()


def test_server_and_child_end_with_a_killed_caller(file):
    code = "import sys; from keras_resnet.runtime.forkserver import start; start('served', {}).run(sys.argv[1:], bool)"
    caller = start("-c", code, "wait", file, module=None, PYTHONPATH=os.pathsep.join([str(file.parent), *sys.path]))
    wait_until(file.read_text, caller)
    caller.kill()
    # Both hold the caller's standard error open for as long as they live.
    assert "Traceback" not in caller.communicate(timeout=30)[1]
    assert file.read_text() == "saved"


def test_an_early_server_goes_to_the_first_taker_with_its_environment_or_is_closed(file):
    before = set(psutil.Process().children())
    with forkserver.started_early("served"):
        (early,) = set(psutil.Process().children()) - before
        servers = [forkserver.start("served", environment) for environment in ({"OWN": "1"}, {}, {})]
    assert [server.process.pid == early.pid for server in servers if server.alive] == [False, True, False]
    for server in servers:
        server.close()
    with forkserver.started_early("served"):
        pass
    assert set(psutil.Process().children()) <= before
