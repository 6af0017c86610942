"""A Keras model, in memory or in a .keras file, is a MODEL."""

import json

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit, softmax

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.inference import keras_runtime
from tests.helpers import picture, saved

PIXELS = np.stack([picture(16, 16, seed) for seed in range(4)])


def backbone(**options):
    return kr.ResNet([1], family="cifar", width=0.5, include_top=False, pooling="avg", **options)


def around(network, *ending, side=16):
    return keras.Sequential([keras.Input((side, side, 3)), network, *ending])


def test_a_runs_network_scores_as_the_run_does_in_memory_and_from_a_file(photo_run, photos, tmp_path):
    model, expected = kr.ResNet(weights=photo_run, classifier_activation=None), kr.evaluate(photo_run, photos)
    model.save(tmp_path / "best.keras")
    for each in model, tmp_path / "best.keras":
        scores = kr.evaluate(each, photos)
        assert (scores["top1"], scores["loss"]) == pytest.approx((expected["top1"], expected["loss"]), abs=1e-4)
        assert scores["trained_on"] is None


def test_outputs_without_names_are_the_datas_classes_or_are_asked_about(photo_run, photos, capsys):
    features = kr.ResNet(weights=photo_run, include_top=False, pooling="avg")
    model = around(features, layers.Dense(3, "softmax"), side=72)
    model.layers[-1].set_weights(photo_run.load_model().get_layer("logits").get_weights())
    right = kr.evaluate(model, photos)["top1"]
    assert right > 0.7 and "taken as the data's classes" in capsys.readouterr().err
    assert kr.evaluate(kr.load(model, class_names=np.roll(photo_run.class_names, 1)), photos)["top1"] <= 1 - right
    with pytest.raises(kr.UserError, match=r"4 outputs for the 3 classes.*class_names"):
        kr.evaluate(around(backbone(), layers.Dense(4, "softmax")), photos)


def test_a_files_loss_decides_the_activation_for_load_and_export(tmp_path, monkeypatch):
    model = around(backbone(), layers.Dense(3))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    model.save(tmp_path / "best.keras")
    classifier, expected = kr.load(tmp_path / "best.keras", class_names="abc"), expit(model(PIXELS))
    np.testing.assert_allclose(classifier.predict(PIXELS), expected, atol=1e-5)
    monkeypatch.setattr(keras_runtime, "FOLDING_PAYS", 0)
    np.testing.assert_allclose(classifier.predict(PIXELS), expected, atol=1e-4)
    for each, names in (tmp_path / "best.keras", "012"), (classifier, "abc"):
        exported = kr.load(kr.export(each, tmp_path / "out", format="onnx"))
        np.testing.assert_allclose(exported.predict(PIXELS), expected, atol=1e-4)
        assert exported.class_names == list(names)


def test_a_loss_that_is_not_in_the_file_is_asked_about(tmp_path):
    def own_loss(targets, outputs):
        return outputs

    model = around(backbone(), layers.Dense(2))
    model.compile("sgd", own_loss)
    model.save(tmp_path / "best.keras")
    with pytest.raises(kr.UserError, match="--activation"):
        kr.load(tmp_path / "best.keras")
    found = kr.load(tmp_path / "best.keras", activation="softmax").predict(PIXELS)
    np.testing.assert_allclose(found, softmax(model(PIXELS), 1), atol=1e-5)


def test_the_users_model_keeps_its_precision():
    mixed = around(backbone(precision="mixed_bfloat16"), layers.Dense(3, "softmax"))
    exact = around(backbone(), layers.Dense(3, "softmax"))
    exact.set_weights(mixed.get_weights())
    np.testing.assert_allclose(kr.load(mixed).predict(PIXELS), exact(PIXELS), atol=1e-5)
    assert 0 < np.abs(kr.load(exact, precision="bfloat16").predict(PIXELS) - exact(PIXELS)).max() < 0.05
    assert [each.layers[0].get_layer("stem_conv").compute_dtype for each in (mixed, exact)] == ["bfloat16", "float32"]


def test_code_in_a_file_is_never_run(tmp_path):
    around(layers.Flatten(), layers.Lambda(lambda x: x / 2), layers.Dense(2, "softmax")).save(tmp_path / "a.keras")
    with keras.src.saving.serialization_lib.SafeModeScope(False), pytest.raises(kr.UserError, match="safe mode"):
        kr.load(tmp_path / "a.keras")
    (tmp_path / "cut.keras").write_bytes((tmp_path / "a.keras").read_bytes()[:500])
    for name, message in ("cut.keras", "damaged"), ("absent.keras", "There is no"):
        with pytest.raises(kr.UserError, match=message):
            kr.load(tmp_path / name)


def test_weights_come_from_our_network_wherever_it_is(tmp_path):
    inner = backbone()
    around(inner, layers.Dense(3, name="logits")).save(tmp_path / "own.keras")
    again = kr.ResNet(weights=tmp_path / "own.keras", include_top=False, pooling="avg")
    np.testing.assert_array_equal(again(PIXELS), inner(PIXELS))
    whole = kr.ResNet([1], family="cifar", classes=4, input_shape=(16, 16, 3), classifier_activation="sigmoid")
    np.testing.assert_array_equal(kr.ResNet(weights=whole)(PIXELS), whole(PIXELS))
    with pytest.raises(kr.UserError, match="holds 0"):
        kr.ResNet(weights=around(layers.Flatten()))


def test_training_starts_from_a_model_in_memory_and_resumes(photos, tmp_path, capsys):
    inner = backbone()
    for _ in range(2):
        run = kr.train(
            photos, tmp_path / "run", weights=around(inner, layers.Dense(7)), size=16, epochs=1, recipe="finetune"
        )
    assert "already finished" in capsys.readouterr().err
    np.testing.assert_array_equal(*(each.get_layer("stem_conv").kernel for each in (run.load_model(), inner)))


def test_the_flags_say_what_a_file_does_not(tmp_path, capsys):
    model = around(backbone(), layers.Dense(3), side=None)
    model.save(tmp_path / "best.keras")
    (tmp_path / "a.png").write_bytes(saved(picture(16, 16, 0), "PNG"))
    command = ["predict", str(tmp_path / "best.keras"), str(tmp_path / "a.png"), "--json"]
    assert main(command) and "--size 224" in capsys.readouterr().err
    assert not main([*command, "--size", "16", "--activation", "softmax", "--class-names", "a,b,c"])
    line, expected = json.loads(capsys.readouterr().out), softmax(model(PIXELS)[0])
    assert dict(zip(line["labels"], line["scores"], strict=True)) == pytest.approx(
        dict(zip("abc", expected, strict=True)), abs=1e-4
    )


def test_what_was_chosen_for_a_model_is_said_once(capsys):
    model = around(layers.Flatten(), layers.Dense(2))
    for _ in range(2):
        kr.load(model)
    notes = capsys.readouterr().err
    assert notes.count("stretched to 16x16") == notes.count("applies a softmax") == 1
