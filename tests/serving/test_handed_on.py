"""What an export holds, and what never leaves it."""

import json
import re
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.inference.runtimes import METADATA
from keras_resnet.serving.session import ServedModel
from tests.helpers import ROOT, write_photos


def assert_private(base, *secrets):
    names = rb"\d\.jpg|\.py\b|\.keras\b|site-packages|pytest-|" + b"|".join(
        re.escape(bytes(secret)) for secret in (ROOT, *secrets)
    )
    for path in base.rglob("*"):
        assert path.is_dir() or not re.search(names, path.read_bytes()), path


def test_a_saved_model_holds_no_path_name_or_features(version, served, photo_run, photos):
    assert_private(version.parent, photo_run.folder, photos)
    features = served("embed", image_bytes=[file.read_bytes() for file in photos.glob("Train/*/*")])["features"]
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    operations = served.session.graph.get_operations()
    constants = [op.outputs[0] for op in operations if op.type == "Const" and op.outputs[0].dtype.is_floating]
    tables = served.session.run([each for each in constants if each.shape[-1:] == features.shape[1:]])
    rows = np.vstack([np.atleast_2d(each) for each in tables if each.ndim < 3])
    assert np.linalg.norm(rows[:, None] - features, axis=2).min() > 0.1


def test_only_the_machine_that_made_an_export_knows_its_run(version, photo_run, tmp_path, monkeypatch):
    copy = shutil.copytree(version, tmp_path / "copy")
    assert kr.load(copy).run.folder == photo_run.folder
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "elsewhere"))
    assert kr.load(copy).run is None


@pytest.mark.parametrize("kind", ["onnx", "litert"])
def test_an_int8_file_holds_no_path_and_owes_nothing_to_the_test_split(backbone_run, tmp_path, kind, capsys):
    data = write_photos(tmp_path / "photos/train", 8).parent
    write_photos(data / "test", 1, seed=1)
    run = kr.train(data, tmp_path / "run", weights=backbone_run)
    assert run.metrics["out_of_fold"]
    for file in data.glob("test/*/*"):
        file.write_text("Any use of this fails.")
    assert main(["export", str(run.folder), str(tmp_path / "base"), "--format", kind, "--int8"]) == 0
    figures = json.loads((tmp_path / f"base/{kind}-1" / METADATA).read_text())["metrics"]["export"]
    # The head was fitted on the validation images, so they show agreement but no score.
    assert figures["images"] == len(run.split["val"]) and "top1" not in figures
    assert "Validation" not in capsys.readouterr().out
    assert_private(tmp_path / "base", tmp_path)


def test_scores_that_are_not_finite_are_no_answer(tmp_path, capsys):
    """The logarithm of a black picture's mean is infinite."""
    images = keras.Input((8, 8, 3))
    logits = keras.layers.Dense(2)(keras.ops.log(keras.layers.GlobalAveragePooling2D()(images)))
    keras.Model(images, keras.layers.Softmax()(logits)).save(tmp_path / "model.keras")
    version, files = kr.export(tmp_path / "model.keras", tmp_path / "base"), []
    assert_private(version.parent, tmp_path)
    for colour in "black", "white":
        files.append(tmp_path / f"{colour}.png")
        Image.new("RGB", (8, 8), colour).save(files[-1])
    served, contents = ServedModel(version), [file.read_bytes() for file in files]
    pixels = np.stack([Image.open(file) for file in files])
    for reply in (
        served(image_bytes=contents),
        served("embed", image_bytes=contents),
        served("serve_pixels", images=pixels),
    ):
        assert reply["ok"].tolist() == [False, True] and not any(np.any(rows[0]) for rows in reply.values())
    for model in version, tmp_path / "model.keras":
        capsys.readouterr()
        assert main(["predict", str(model), *map(str, files), "--json"]) == 1
        output, errors = capsys.readouterr()
        assert json.loads(output)["file"] == str(files[1])
        assert "black.png: the model's scores for it are NaN or infinite" in errors
        with pytest.raises(kr.UserError, match="NaN or infinite"):
            kr.evaluate(model, (pixels, np.arange(2)))


def test_a_detectors_nan_is_not_taken_for_an_empty_picture(detector_run, shapes):
    detector = kr.load(detector_run)
    detector.model.weights[-1].assign(detector.model.weights[-1] * np.nan)
    with pytest.raises(kr.UserError, match="NaN or infinite"):
        detector.predict(shapes / "test/0.png", labels=True)
