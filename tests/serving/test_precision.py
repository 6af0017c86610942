"""Exports in bfloat16, and exports that run out of memory."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.inference.runtimes import versions
from keras_resnet.runtime import processes
from keras_resnet.serving import writers
from keras_resnet.serving.session import ServedModel


def test_a_bfloat16_export_is_float32_outside(photo_run, photos, served, tmp_path, capsys):
    assert main(["export", str(photo_run.folder), str(tmp_path), "--precision", "bfloat16"]) == 0
    printed = capsys.readouterr().out
    assert "Same prediction as float32 on 100.0%" in printed and "Latency" in printed and "docker" in printed
    rounded, files = ServedModel(tmp_path / "1"), sorted(photos.glob("test/*/*.jpg"))
    contents = [file.read_bytes() for file in files]
    for signature, output in ("serving_default", "probabilities"), ("embed", "features"):
        found, exact = (model(signature, image_bytes=contents)[output] for model in (rounded, served))
        assert found.dtype == np.float32 and 0 < np.abs(found - exact).max() < 0.05 * exact.max()
    assert kr.load(tmp_path).predict(files).shape == (12, 3)
    with pytest.raises(kr.UserError, match="can't change to float32"):
        kr.load(tmp_path, precision="float32")
    with pytest.raises(kr.UserError, match="Only a SavedModel"):
        kr.export(photo_run, tmp_path, format="onnx", precision="bfloat16")


def test_tensorflows_own_loader_runs_an_export(version, served, photos):
    contents = [next(photos.glob("test/*/*.jpg")).read_bytes(), b"bad"]
    loaded = tf.saved_model.load(str(version))
    found = loaded.signatures["serving_default"](image_bytes=tf.constant(contents))
    np.testing.assert_allclose(found["probabilities"], served(image_bytes=contents)["probabilities"], atol=1e-5)


def raise_(error):
    raise error


@pytest.mark.parametrize(
    ("module", "name", "exhausting"),
    [
        (writers, "freeze", lambda *_: np.empty(2**60, np.uint8)),
        (writers, "freeze", lambda *_: raise_(tf.errors.ResourceExhaustedError(None, None, "OOM"))),
        (processes, "command", lambda *_: [sys.executable, "-c", "import signal; signal.raise_signal(9)"]),
    ],
)
def test_running_out_of_memory_is_one_line(digits_run, tmp_path, monkeypatch, module, name, exhausting, fresh_process):
    monkeypatch.setattr(module, name, exhausting)
    with pytest.raises(kr.UserError, match="memory ran out"):
        kr.export(digits_run, tmp_path)
    assert not versions(tmp_path)
