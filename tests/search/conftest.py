import pytest

from keras_resnet.runtime.forkserver import ForkServer
from keras_resnet.search import trial


@pytest.fixture
def in_process(monkeypatch):
    """Trials run in the test's own process, which has loaded the libraries, and latency is not timed."""
    monkeypatch.setattr(ForkServer, "start", lambda _: None)
    monkeypatch.setattr(ForkServer, "run", lambda _, arguments, *__, **___: trial.main(*arguments))
    monkeypatch.setattr(trial, "serving_latency_ms", lambda model: model.count_params() / 1000)
