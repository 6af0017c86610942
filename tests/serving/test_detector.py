import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_resnet as kr
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.sources import open_data
from keras_resnet.data.targets import Boxes
from keras_resnet.data.views import centre_view
from keras_resnet.errors import UserError
from keras_resnet.inference.frozen import freeze
from keras_resnet.serving import graph_images, writers
from keras_resnet.serving.session import ServedModel
from keras_resnet.tasks import task_of_reply
from keras_resnet.tasks.base import Sizes
from keras_resnet.tasks.detect.task import MAX_DETECTIONS, Detect
from tests.helpers import saved
from tests.shapes import draw_shapes

TURNS = {1: None, 3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 7: Image.Transpose.TRANSVERSE}


@pytest.fixture(scope="module")
def version(detector_run, tmp_path_factory):
    return kr.export(detector_run, tmp_path_factory.mktemp("root") / "shapes")


@pytest.fixture(scope="module")
def served(version):
    return ServedModel(version)


@pytest.fixture(scope="module")
def local(detector_run):
    return kr.load(detector_run)


def rows_of(reply):
    """As REST gives them."""
    rows = zip(*(value.tolist() for value in reply.values()), strict=True)
    return json.loads(json.dumps([dict(zip(reply, row, strict=True)) for row in rows], default=bytes.decode))


def assert_same_prediction(found, expected, pixels=0.5):
    assert found["labels"] == expected["labels"]
    np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=pixels)
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=0.03)


def turned_jpeg(image, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(image.transpose(TURNS[orientation]) if orientation > 1 else image, "JPEG", exif=exif, quality=95)


@pytest.mark.parametrize("pad", [True, False])
def test_the_graph_suppresses_as_postprocess_does(pad):
    rng, preprocessing = np.random.default_rng(0), Preprocessing(height=64, width=96, pad=pad)
    task, sizes = Detect("abc", [0.5] * 3, preprocessing), np.array([(480, 641), (1001, 90), (7, 300), (64, 96)])
    centres, reach = rng.uniform(0, 1, (4, 600, 2)), rng.uniform(0.05, 0.3, (4, 600, 2))
    # Many scores are equal. The first two images have more boxes than slots, and the last has none.
    scores = (rng.random((4, 600, 3)) ** np.array([1, 1, 40, 1])[:, None, None]).round(2)
    output = np.concatenate([centres - reach, centres + reach, centres, scores], 2).astype(np.float32)
    output[-1] = 0
    resized = graph_images.resized_sizes(tf.constant(sizes), preprocessing)
    reply = task.serve(tf.constant(output), None, Sizes(tf.constant(sizes), resized))
    rows = rows_of({name: value.numpy() for name, value in reply.items()})
    for row, dense, size in zip(rows, output, map(tuple, sizes.tolist()), strict=True):
        expected, count = task.answer(dense, size), row["count"]
        assert row["labels"] == ["abc"[n] for n in expected.classes] + [""] * (MAX_DETECTIONS - count)
        assert row["scores"][:count] == expected.scores.tolist() and not np.any(row["boxes"][count:])
        np.testing.assert_allclose(np.reshape(row["boxes"][:count], (-1, 4)), expected.pixels, atol=1e-3)
        assert_same_prediction(task_of_reply(row).served_prediction(row, 5), task.prediction(expected, 5), 0.011)
        assert task.matches(row, dense, size)
    assert rows[0]["count"] > 200 and not task.matches(rows[0], output[0], (641, 480))


def test_the_session_loader_scores_as_the_run_does(served, version, detector_run, shapes, local):
    test = open_data(shapes).splits["test"]
    rows, found = rows_of(served(image_bytes=[test.source(n).read_bytes() for n in range(len(test))])), []
    for row, truth, expected in zip(rows, test.labels, local.predict(test, labels=True), strict=True):
        boxes, labels, scores = (row[key][: row["count"]] for key in ("boxes", "labels", "scores"))
        found.append(Boxes.from_pixels(boxes, list(map(local.class_names.index, labels)), truth.size, scores=scores))
        assert_same_prediction(task_of_reply(row).served_prediction(row, 5), expected)
    own = pytest.approx(detector_run.metrics["test_map"], abs=0.005)
    assert local.task.score(found, test.labels)["map"] == own and kr.evaluate(version, shapes)["map"] == own
    assert detector_run.metrics["test_map"] > 0.5


def test_boxes_are_in_the_upright_original_and_bad_files_fail_alone(served, version, local, tmp_path):
    image = draw_shapes(np.random.default_rng(3))[0]
    image = image.resize((5 * image.width, 5 * image.height))
    (expected,) = local.predict([image], labels=True)
    files = [turned_jpeg(image, orientation) for orientation in TURNS]
    cut, *good, empty = rows_of(served(image_bytes=[files[0][:900], *files, b""]))
    (tmp_path / "turned.jpg").write_bytes(files[2])
    found = [
        Detect.served_prediction(row, 5) for row in good + rows_of(served("serve_pixels", images=[np.asarray(image)]))
    ]
    for prediction in *found, *kr.load(version).predict(tmp_path / "turned.jpg", labels=True):
        assert_same_prediction(prediction, expected, 3)
    assert expected["labels"] and all(row["ok"] for row in good)
    for row in cut, empty:
        assert not any(np.any(row[key]) for key in ("ok", "count", "confident", "boxes", "scores"))
        assert set(row["labels"]) == {""}


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_halved_jpeg_keeps_its_own_size(monkeypatch, orientation):
    monkeypatch.setattr(graph_images, "MAX_PIXELS", 1000)
    content = tf.constant(turned_jpeg(Image.new("RGB", (91, 41)), orientation))
    pixels = graph_images.decode(content, Preprocessing(height=8, width=8))
    assert pixels.shape == (21, 46, 3) and graph_images.original_size(content, pixels).numpy().tolist() == [41, 91]


@pytest.mark.parametrize("changes", [{"pad": True}, {"pad": True, "interpolation": "bicubic"}, {}])
@pytest.mark.parametrize("size", [(96, 128), (151, 113), (20, 33)])
def test_the_graph_resizes_to_the_pixels_that_the_run_saw(size, changes):
    preprocessing = Preprocessing(height=64, width=64, **changes)
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    view = graph_images.view(tf.constant(image[None]), preprocessing, exact=True)[0].numpy()
    assert np.abs(view - centre_view(image, preprocessing)).mean() < 0.01


def test_empty_and_wholly_bad_batches(served):
    assert served(image_bytes=np.array([], object))["boxes"].shape[::2] == (0, 4)
    assert served("serve_pixels", images=np.zeros((0, 50, 60, 3), np.uint8))["count"].shape == (0,)
    assert served(image_bytes=[b"", b"x"])["count"].tolist() == [0, 0]


@pytest.mark.parametrize(("kind", "int8"), [("onnx", False), ("onnx", True), ("litert", False)])
def test_other_formats_score_as_the_run_does(detector_run, shapes, tmp_path, kind, int8):
    folder = kr.export(detector_run, tmp_path, format=kind, int8=int8)
    figures = json.loads((folder / "assets.extra/metadata.json").read_text())["metrics"]["export"]
    assert figures["float32_map"] == pytest.approx(detector_run.metrics["val_map"], abs=0.005)
    assert figures["gap"] > 1e-4 if int8 else figures["agreement"] == 1
    own = pytest.approx(detector_run.metrics["test_map"], abs=0.05 if int8 else 1e-3)
    assert kr.evaluate(folder, shapes)["map"] == own
    with pytest.raises(UserError, match="this one finds objects"):
        kr.load(folder).embed(shapes / "test" / "0.png")


def test_bfloat16_scores_nearly_as_float32_does(detector_run, shapes, tmp_path, capsys):
    own = pytest.approx(detector_run.metrics["test_map"], abs=0.03)
    assert kr.evaluate(detector_run, shapes, precision="bfloat16")["map"] == own
    assert "Same prediction as float32" in capsys.readouterr().err
    assert kr.evaluate(kr.export(detector_run, tmp_path / "shapes", precision="bfloat16"), shapes)["map"] == own


def test_a_users_detector_is_a_model(detector_run, shapes, tmp_path, local):
    model = kr.Detector(class_names=local.class_names, weights=detector_run, input_shape=local.preprocessing.shape)
    model.compile("sgd", kr.DetectionLoss())
    model.save(file := tmp_path / "own.keras")
    wrapped = keras.Sequential([keras.Input(model.input_shape[1:]), keras.layers.RandomBrightness(0.1), model])
    again = kr.Detector(class_names=local.class_names, weights=file, input_shape=local.preprocessing.shape)
    for each in wrapped, file, again:
        assert kr.evaluate(each, shapes)["map"] == pytest.approx(detector_run.metrics["test_map"], abs=1e-3)
    for message, call in {
        "needs no activation": lambda: kr.load(model, activation="sigmoid"),
        "has 2 classes, but 3": lambda: kr.export(model, tmp_path / "out", class_names=list("abc")),
        "int8 doesn't apply to a detector": lambda: kr.export(model, tmp_path / "out", format="litert", int8=True),
    }.items():
        with pytest.raises(UserError, match=message):
            call()


def test_a_wrong_graph_is_refused_though_it_finds_nothing(tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    options = {"class_names": ["a"], "weights": None, "input_shape": (32, 32, 1), "stages": (1, 1, 1), "width": 0.125}
    model, other = kr.Detector(**options), kr.Detector(**options)
    other.get_layer("level1_box").bias.assign(np.ones(4))
    assert not len(kr.load(other).predict(np.zeros((1, 32, 32, 1), np.uint8))[0].scores)
    monkeypatch.setattr(writers, "freeze", lambda _, shape: freeze(other, shape))
    with pytest.raises(UserError, match="dense differs from the trained model"):
        kr.export(model, tmp_path / "out")
