import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.inference.explain import _on_photo, grad_cam
from keras_resnet.inference.predictor import Predictor
from tests.inference.on_any_backend import check_nested_backbone


def test_a_nested_backbone_is_explained_and_embedded():
    check_nested_backbone()


def test_a_subclassed_model_is_explained_at_the_map_that_it_uses(digits_run):
    class Early(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.unused = keras.layers.Conv2D(4, 3), keras.layers.Conv2D(4, 3)
            self.dense = keras.layers.Dense(10)

        def call(self, x):
            self.unused(x := self.used(x))
            return self.dense(keras.ops.mean(x, (1, 2)))

    model, views = Early(), np.random.default_rng(0).integers(0, 256, (2, 8, 8, 1), np.uint8)
    model(views.astype(np.float32))
    assert grad_cam(model, views, np.arange(2)).shape == (2, 6, 6)
    assert Predictor.of(model, digits_run.record.model).embed(views).shape == (2, 4)


@pytest.mark.parametrize(("fields", "span"), [({}, (0, 100)), ({"crop_fraction": 1}, (50, 100))])
def test_heat_lands_where_the_network_looked(fields, span):
    heat = np.repeat([[1.0, 0]], 16, 1)
    found = _on_photo(heat, Preprocessing(height=32, width=32, **fields), (100, 200), (200, 100))
    hot = np.flatnonzero(found[50] > 0.5)
    assert (hot[0], hot[-1] + 1) == span


def test_predict_writes_overlays_and_embeddings_and_harms_no_file(photo_run, photos, tmp_path, capsys):
    folder = shutil.copytree(photos / "test", tmp_path / "photos")
    out, vectors = folder / "heat", tmp_path / "vectors.npz"
    out.mkdir()
    (out / "0.gradcam.jpg").write_text("mine")
    command = ["predict", str(photo_run.folder), str(folder), "--json", "--explain", str(out), "--embeddings"]
    for _ in range(2):
        # The user's file is no image, so it is reported.
        assert main([*command, str(vectors)]) == 1
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert len({row["explanation"] for row in rows}) == len(rows) == len(list(out.iterdir())) - 1 == 12
    assert (out / "0.gradcam.jpg").read_text() == "mine"
    classifier, stored = kr.load(photo_run), np.load(vectors)
    drawn = np.asarray(classifier.explain(rows[5]["file"])[0], float)
    assert np.abs(drawn - np.asarray(Image.open(rows[5]["explanation"]))).mean() < 3
    assert stored["files"].tolist() == [row["file"] for row in rows]
    kernel, bias = classifier.model.get_layer("logits").get_weights()
    found = classifier.task.activate(stored["embeddings"] @ kernel + bias)
    np.testing.assert_allclose(found, classifier.predict(stored["files"].tolist()), atol=1e-4)

    np.savez(vectors, embeddings=[1], files=["mine"])
    assert main([*command, str(vectors)]) == 1
    assert np.load(vectors)["files"].tolist() == ["mine"]


@pytest.mark.parametrize(("kind", "int8"), [("savedmodel", False), ("onnx", False), ("litert", True)])
def test_exports_give_the_runs_embeddings(photo_run, photos, version, tmp_path, kind, int8):
    folder = version if kind == "savedmodel" else kr.export(photo_run, tmp_path / "model", format=kind, int8=int8)
    files = sorted(Path(photos / "test").rglob("*.jpg"))
    expected = kr.load(photo_run).embed(files)
    found = kr.load(folder).embed(files)
    np.testing.assert_allclose(found, expected, atol=(0.1 if int8 else 0.01) * expected.max())
