import json

import numpy as np
import pytest
from PIL import Image

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.data.sources import open_data
from keras_resnet.inference import keras_runtime
from keras_resnet.inference.familiarity import Familiarity
from keras_resnet.serving.session import ServedModel


def test_two_percent_of_new_images_are_flagged_also_where_training_had_copies():
    rng = np.random.default_rng(0)
    features = np.repeat(3 + rng.normal(size=(400, 30)), 3, 0)
    familiarity = Familiarity.fit(features, np.arange(1200) // 3, np.ones(1200, bool))
    assert familiarity.unfamiliar(3 + rng.normal(size=(5000, 30))).mean() == pytest.approx(0.02, abs=0.012)
    assert familiarity.unfamiliar(rng.normal(size=(100, 30))).all()


@pytest.mark.parametrize("count", [10, 12, 33, 100, 400])
def test_the_axes_give_no_image_away(count):
    """Neither the mean nor the axes come near an image, be it an outlier or one with copies."""
    features = 1 + np.random.default_rng(0).normal(size=(count, 500))
    features[0] -= 2
    features = np.vstack([features, features[[1] * 20]])
    units = np.r_[np.arange(count), [1] * 20]
    found = Familiarity.fit(features, units, np.ones(len(units), bool))
    assert len(found.axes) == min(32, count // 10)
    centred = features / np.linalg.norm(features, axis=1, keepdims=True) - found.mean
    explained = np.square(centred @ found.axes.T).sum(1) / np.square(centred).sum(1)
    assert explained.max() < 0.6 and np.linalg.norm(centred, axis=1).min() > 0.5


def test_too_few_images_leave_no_record():
    features, everything = np.random.default_rng(0).normal(size=(30, 50)), np.ones(30, bool)
    assert Familiarity.fit(features[np.arange(30) % 9], np.arange(30), everything) is None
    assert Familiarity.fit(features, np.arange(30) % 2, everything) is None


def test_the_run_and_its_export_flag_the_same_images(digits_run, digits_version, tmp_path, capsys, monkeypatch):
    digits, rng = open_data("digits").splits["test"].sample(60), np.random.default_rng(0)
    images = [digits.image(n)[..., 0] for n in range(60)] + list(rng.integers(200, 256, (40, 8, 8), np.uint8))
    (tmp_path / "new").mkdir()
    files = [tmp_path / "new" / f"{number:03}.png" for number in range(100)]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(image).save(file)

    def flags(model):
        assert main(["predict", str(model), str(tmp_path / "new"), "--json"]) == 0
        return [json.loads(line)["unfamiliar"] for line in capsys.readouterr().out.splitlines()]

    expected, version = flags(digits_run.folder), digits_version
    assert np.mean(expected[:60]) < 0.15 and np.mean(expected[60:]) > 0.8
    served = ServedModel(version)(image_bytes=[*(file.read_bytes() for file in files), b"no image"])
    assert served["unfamiliar"].tolist() == [*expected, False] and flags(version) == expected
    monkeypatch.setattr(keras_runtime, "FOLDING_PAYS", 0)
    assert flags(digits_run.folder) == expected


def test_an_own_model_learns_what_is_familiar_from_the_data_of_its_export(digits_run, tmp_path):
    served = ServedModel(kr.export(digits_run.load_model(), tmp_path, data="digits"))
    digits = open_data("digits").splits["test"]
    bright = np.random.default_rng(0).integers(200, 256, (40, 8, 8, 1), np.uint8)
    own, other = (served("serve_pixels", images=x)["unfamiliar"].mean() for x in (digits.store[digits.rows], bright))
    assert own < 0.1 and other > 0.8
