import errno
import signal

import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.training import checkpoint
from keras_resnet.training.history import read_history
from tests.helpers import TINY, TINY_FLAGS, finish, saved_step, start, stripes_file, weights_of

SETTINGS = {"epochs": 2, "batch_size": 4, "dropout": 0.2, "weight_averaging": 0.9, "checkpoint_seconds": 0}
# The process signals itself, because a signal from outside could come at any step.
SIGNAL_AT_STEP = """
import os, sys
from keras_resnet.cli import main
from keras_resnet.training import checkpoint
save = checkpoint.save
def save_and_signal(path, model, progress):
    save(path, model, progress)
    if progress.step == int(sys.argv[2]):
        os.kill(os.getpid(), int(sys.argv[1]))
checkpoint.save = save_and_signal
sys.exit(main(sys.argv[3:]))
"""


def test_a_run_stopped_in_every_way_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    data, folder = stripes_file(tmp_path / "data.npz", 96), tmp_path / "broken"
    flags = [text for name, value in SETTINGS.items() for text in (f"--{name.replace('_', '-')}", value)]
    for number, status in (signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130):
        before = saved_step(folder)
        arguments = int(number), before + 4, "train", data, "--out", folder, *TINY_FLAGS, *flags
        finish(start("-c", SIGNAL_AT_STEP, *arguments, module=None), status)
        assert before + 4 <= saved_step(folder) < before + 10

    def save_and_interrupt(*arguments):
        save(*arguments)
        signal.raise_signal(signal.SIGINT)

    before, save = saved_step(folder), checkpoint.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save", save_and_interrupt)
        kr.train(data, folder, **TINY, **SETTINGS)
    assert saved_step(folder) == before + 1

    def fill_the_disk(path, content):
        if saved_step(folder) >= 30:
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    write_bytes = checkpoint.Path.write_bytes
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoint.Path, "write_bytes", fill_the_disk)
        kr.train(data, folder, **TINY, **SETTINGS)
    assert saved_step(folder) == 30

    kr.train(data, folder, **TINY, **SETTINGS)
    whole = kr.train(data, tmp_path / "whole", **TINY, **SETTINGS)
    np.testing.assert_array_equal(weights_of(folder), weights_of(whole))
    for resumed, unbroken in zip(read_history(folder), read_history(whole.folder), strict=True):
        assert resumed == pytest.approx(unbroken, rel=1e-4)
