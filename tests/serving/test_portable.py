import json

import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.data.sources import open_data
from keras_resnet.inference.runtimes import versions


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("kind", ["onnx", "litert"])
def test_other_formats_answer_as_the_run_does(digits_run, tmp_path, kind, int8):
    folder = kr.export(digits_run, tmp_path, format=kind, int8=int8)
    assert not versions(tmp_path)
    figures = json.loads((folder / "assets.extra/metadata.json").read_text())["metrics"]["export"]
    assert figures["float32_top1"] == digits_run.metrics["val_top1"]
    assert figures["megabytes"] < figures["float32_megabytes"] * (0.5 if int8 else 1.1)
    test = open_data("digits").splits["test"]
    gap = np.abs(kr.load(folder).predict(test) - kr.load(digits_run).predict(test)).max()
    assert 1e-4 < gap < 0.25 if int8 else gap < 1e-4
    assert kr.evaluate(tmp_path, "digits")["top1"] == pytest.approx(digits_run.metrics["test_top1"], abs=0.015)


@pytest.mark.parametrize("kind", ["onnx", "litert"])
def test_int8_leaves_a_head_on_square_roots_finite(photos, backbone_run, trained, tmp_path, kind):
    run = trained("square roots", photos, weights=backbone_run)
    assert run.record.model.head_sqrt
    assert kr.evaluate(kr.export(run, tmp_path / "export", format=kind, int8=True), photos)["top1"] > 0.8
