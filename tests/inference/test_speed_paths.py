"""Folding, batch sizes and bfloat16 give the model's own numbers."""

import keras
import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.data import copies, decoding
from keras_resnet.inference import keras_runtime
from keras_resnet.inference.frozen import freeze
from keras_resnet.inference.predictor import Predictor
from keras_resnet.models import network
from keras_resnet.models.introspection import record_of
from keras_resnet.runtime.hardware import Gpu
from tests.helpers import ROOT, classify, python, randomise

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)


@pytest.fixture
def always_folding(monkeypatch):
    monkeypatch.setattr(keras_runtime, "FOLDING_PAYS", 0)
    monkeypatch.setattr(keras.Model, "predict_on_batch", None)


def test_a_folded_network_follows_the_models_weights(photo_run, photos, always_folding):
    classifier, files = kr.load(photo_run), sorted(photos.glob("test/*/*.jpg"))
    views = np.stack([classifier.view(decoding.decode(file)) for file in files])
    for _ in range(2):
        np.testing.assert_allclose(classifier.predict(files), classifier.model(views), atol=1e-5)
        randomise(classifier.model)


@pytest.mark.parametrize(
    "options", [{"shortcut": "A"}, {"version": "v2", "shortcut": "D", "squeeze_excite": 0.25}, {"merge": "concat"}]
)
def test_nested_networks_with_two_stage_heads_fold_in_both_precisions(options, monkeypatch):
    monkeypatch.setattr(network, "MAX_FLAT_BLOCKS", 1)
    record = record_of(kr.ResNet([1, 1], family="cifar", **options)).replace(head_stages=2)
    model = randomise(classify(4).build(record))
    frozen = freeze(model, (32, 32, 3))
    np.testing.assert_allclose(frozen.network()(list(PIXELS))["output"], model(PIXELS), atol=1e-5)
    exact, rounded = (each.network()(list(PIXELS))["features"] for each in (frozen, frozen.in_bfloat16()))
    assert rounded.dtype == "float32" and 0 < np.abs(rounded - exact).max() < 0.03 * np.abs(exact).max()


def test_batches_are_bytes_in_few_shapes_that_fill_a_gpu(digits_run, monkeypatch):
    loaded, sent = kr.load(digits_run), []
    predict, pixels = loaded.model.predict_on_batch, np.zeros((1030, *loaded.preprocessing.shape), np.uint8)
    monkeypatch.setattr(loaded.model, "predict_on_batch", lambda x: sent.append((len(x), x.dtype)) or predict(x))
    loaded.predict(pixels[:1])
    monkeypatch.setattr(keras_runtime, "find_gpus", lambda: [Gpu("H100", 9.0, "0")])
    on_gpu = Predictor.of(loaded.model, loaded.interface)
    loaded.model.jit_compile = True
    assert [len(on_gpu.predict(pixels[:count])) for count in (5, 7, 1030)] == [5, 7, 1030]
    assert sent == [(count, np.uint8) for count in (1, 8, 8, 1024, 1024)]


def test_evaluate_decodes_each_photo_once(photo_run, photos, monkeypatch):
    decoded, pixels_of = [], decoding.pixels_of
    for module in copies, decoding:
        monkeypatch.setattr(module, "pixels_of", lambda *given: decoded.append(1) or pixels_of(*given))
    result = kr.evaluate(photo_run, photos / "Train")
    assert (len(decoded), result["count"]) == (36, len(photo_run.split["val"]))


@pytest.mark.parametrize("folding_pays", [0, np.inf])
def test_bfloat16_is_close_and_is_compared_once(digits_run, folding_pays, monkeypatch, capsys):
    monkeypatch.setattr(keras_runtime, "FOLDING_PAYS", folding_pays)
    classifier = kr.load(digits_run, precision="bfloat16")
    pixels = PIXELS[:, :8, :8, :1]
    exact = kr.load(digits_run).predict(pixels)
    for _ in range(2):
        assert 1e-5 < np.abs(classifier.predict(pixels) - exact).max() < 0.1
    notes = capsys.readouterr().err
    assert notes.count("ms an image (float32: ") == 1 and "of the first batch" in notes and "within 0.\n" not in notes


def test_the_commands_take_bfloat16_and_name_a_processor_without_it(photo_run, photos, monkeypatch, capsys):
    monkeypatch.setattr(keras_runtime, "instruction_sets", frozenset)
    monkeypatch.setattr(keras_runtime, "find_gpus", list)
    for verb, *rest in ("predict", photos / "test"), ("evaluate", "--data", photos, "--crops", 10):
        assert main([verb, str(photo_run.folder), *map(str, rest), "--precision", "bfloat16"]) == 0
        notes = capsys.readouterr().err
        assert "no bfloat16 instructions" in notes and "Same prediction as float32 on 100.0%" in notes
    with pytest.raises(kr.UserError, match="float32 or bfloat16"):
        kr.load(photo_run, precision="float16")


def test_jax_predicts_explains_and_reads_activations_without_tensorflow(digits_run):
    code = """
import sys
sys.modules["tensorflow"] = None
sys.path.append(sys.argv[2])
import keras_resnet as kr
from keras_resnet.inference import keras_runtime
from tests.inference.on_any_backend import check_nested_backbone, check_single_unit
keras_runtime.FOLDING_PAYS = 0
check_nested_backbone()
check_single_unit()
print(kr.evaluate(sys.argv[1], "digits", precision="bfloat16")["top1"])
"""
    top1 = float(python(code, digits_run.folder, ROOT, KERAS_BACKEND="jax"))
    assert top1 == pytest.approx(digits_run.metrics["test_top1"], abs=0.015)
