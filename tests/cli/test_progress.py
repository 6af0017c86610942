import threading
import time

import pytest

from keras_resnet import console


@pytest.fixture
def impatient(monkeypatch):
    for name in "BAR_SECONDS", "LOG_SECONDS", "PATIENCE_SECONDS":
        monkeypatch.setattr(console, name, 0.01)


def test_quick_steps_are_silent(capsys):
    with console.working("Saving"):
        assert list(console.tracked("Reading", "abc", 3)) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_a_slow_step_shows_its_count(impatient, capsys):
    with console.working("Exporting"):
        for _ in console.tracked("Reading", range(3), 3):
            time.sleep(0.02)
    log = capsys.readouterr().err
    assert "2/3" in log and "\x1b" not in log


def test_a_step_with_nothing_to_count_shows_its_time_until_it_fails(impatient, capsys):
    with pytest.raises(ValueError), console.working("Saving"):
        running = threading.active_count()
        time.sleep(0.3)
        raise ValueError
    assert "Saving: 00:00" in capsys.readouterr().err and threading.active_count() < running
