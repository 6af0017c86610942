"""A detector on drawn shapes, from the trainer and from a user's own fit."""

import json

import keras
import numpy as np
import pytest
from PIL import Image

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.sources import open_data
from keras_resnet.data.targets import CROWD, DIFFICULT, Boxes
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.tasks.detect import Detect
from keras_resnet.training import checkpoint
from tests.helpers import python, weights_of
from tests.shapes import SMALL_DETECTOR, write_shapes

SIZE = (100, 200)


def scores(predicted, truth, **options):
    task = Detect(["a", "b"])
    return task.score(task.collect([predicted]), task.collect([Boxes.from_pixels(*truth, SIZE, **options)]))


def test_it_learns_shapes_and_evaluate_agrees(detector_run, shapes):
    assert detector_run.metrics["test_map"] > 0.75 and detector_run.metrics["test"]["map50"] > 0.97
    result = kr.evaluate(detector_run, shapes)
    assert (result["map"], result["count"]) == (pytest.approx(detector_run.metrics["test_map"], abs=1e-3), 24)


def test_it_learns_shapes_on_jax_without_tensorflow(shapes, tmp_path):
    code = (
        "import sys; sys.modules['tensorflow'] = None; import keras_resnet as kr;"
        f"print(kr.train(*sys.argv[1:], **{SMALL_DETECTOR}).metrics['test_map'])"
    )
    assert float(python(code, shapes, tmp_path, KERAS_BACKEND="jax")) > 0.75


def test_boxes_are_in_pixels_of_the_upright_original(detector_run, shapes, tmp_path, capsys):
    test = open_data(shapes).splits["test"]
    index = next(n for n, boxes in enumerate(test.labels) if len(boxes.classes) == 2 and boxes.size == (80, 144))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(test.source(index)).resize((720, 400)).rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif)
    assert main(["predict", str(detector_run.folder), str(tmp_path / "phone.jpg"), "--json"]) == 0
    line, truth = json.loads(capsys.readouterr().out), test.labels[index]
    found = sorted(zip(line["boxes"], line["labels"], strict=True))
    assert set(line) == {"file", "boxes", "labels", "scores"}
    assert [label for _, label in found] == [detector_run.class_names[n] for n in truth.classes]
    np.testing.assert_allclose([box for box, _ in found], 5 * truth.pixels, atol=25)


def test_a_killed_run_resumes_to_the_same_weights(detector_run, tmp_path, monkeypatch, capsys):
    data, save = write_shapes(tmp_path / "data", 20, seed=3), checkpoint.save
    settings = {"weights": detector_run, "epochs": 2, "size": "72x96", "checkpoint_seconds": 0}
    unbroken = kr.train(data, tmp_path / "unbroken", **settings)

    def save_and_stop(path, model, progress):
        save(path, model, progress)
        if progress.step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save", save_and_stop)
        kr.train(data, tmp_path / "run", **settings)
    resumed = kr.train(data, tmp_path / "run", **settings)
    assert "Resuming at step 3" in capsys.readouterr().err
    np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))
    # From pretrained weights, the early stages and the backbone's batch norm stay, and the head's own goes on.
    old, new = open_weights(detector_run).tensors, open_weights(resumed).tensors
    names = ("stage1_block1_conv1", "stage3_block1_bn1", "stage3_block1_conv1", "level1_bn")
    assert [np.array_equal(old[name][-1], new[name][-1]) for name in names] == [True, True, False, False]

    file = data / "0.xml"
    file.write_text(file.read_text().replace("</ymax>", ".5</ymax>"))
    with pytest.raises(kr.UserError, match=r"changed or relabelled: 0\.png"):
        kr.train(data, tmp_path / "run", **settings)


def test_it_trains_in_a_users_own_fit(shapes, tmp_path):
    data = kr.dataset(shapes, size="72x96")
    model = kr.Detector([1, 1, 1, 1], width=0.125, weights=None, class_names=data.class_names)
    model.compile(kr.optimizer("detect", model, data.train, epochs=8), kr.DetectionLoss())
    losses = model.fit(data.train, validation_data=data.val, epochs=8, verbose=0).history["val_loss"]
    model.save(tmp_path / "own.keras")
    assert losses[-1] < losses[0] / 2 and kr.evaluate(model, shapes)["map50"] > 0.9
    assert keras.saving.load_model(tmp_path / "own.keras").evaluate(data.val, verbose=0) == pytest.approx(losses[-1])


def test_the_loss_wants_the_box_and_forgives_what_lies_in_an_ignored_region():
    centres = np.array([[0.2, 0.2], [0.7, 0.7]])
    right = np.column_stack([centres - 0.1, centres + 0.1, centres, [1, 0]])[None].astype(np.float32)
    targets = np.array([[[0.1, 0.1, 0.3, 0.3, 0, 1], [0.6, 0.6, 0.8, 0.8, 0, 0]]], np.float32)
    shifted, extra, ignoring, loss = right.copy(), right.copy(), targets.copy(), kr.DetectionLoss()
    shifted[0, 0, 2], extra[0, 1, -1], ignoring[0, 1, -1] = 0.5, 0.9, -1
    assert loss(targets, right) < 1e-4 and loss(ignoring, extra) < 1e-4
    assert (
        float(loss(targets, extra)) == pytest.approx(0.9**2 * -np.log(0.1), abs=1e-3) and loss(targets, shifted) > 0.5
    )


def test_scores_follow_cocos_definition():
    # An IoU of 0.72 passes five of the ten thresholds.
    found = scores(Boxes.from_pixels([0, 0, 72, 10], [0], SIZE), ([0, 0, 100, 10], [0]))
    assert (found["map"], found["map50"], found["classes"][1]["map"]) == (pytest.approx(0.5), pytest.approx(1), None)


@pytest.mark.parametrize(("mark", "expected"), [(0, 51 / 101 / 3), (DIFFICULT, 1 / 3), (CROWD, 1)])
def test_a_difficult_box_is_no_miss_and_a_crowd_excuses_what_is_inside(mark, expected):
    boxes = [[110, 10, 120, 20], [130, 10, 140, 20], [0, 0, 50, 50]]
    predicted = Boxes.from_pixels(boxes, [0, 0, 0], SIZE, scores=[0.9, 0.8, 0.7])
    found = scores(predicted, ([[0, 0, 50, 50], [100, 0, 200, 100]], [0, 0]), marks=[0, mark])
    assert found["map"] == pytest.approx(expected)


def test_the_threshold_gives_the_best_f1():
    task, boxes = Detect(["a"]), [[20 * n, 0, 20 * n + 10, 10] for n in range(4)]
    predicted = task.collect([Boxes.from_pixels(boxes, [0] * 4, SIZE, scores=[0.9, 0.4, 0.2, 0.1])])
    truth = task.collect([Boxes.from_pixels(boxes[:2], [0, 0], SIZE)])
    assert task.calibrated(predicted, truth).get("thresholds") == pytest.approx((0.3,))


def test_overlaps_are_suppressed_within_a_class_only():
    task = Detect(["a", "b"], preprocessing=Preprocessing(height=64, width=64, pad=True))
    cells = np.array([[-0.1, 0.25, 0.5, 0.5, 0, 0, 0.9, 0], [-0.1, 0.25, 0.55, 0.5, 0, 0, 0.8, 0.7]], np.float32)
    found = task.answer(cells, SIZE)
    assert found.classes.tolist() == [0, 1] and found.pixels.round().tolist() == [[0, 0, 100, 50], [0, 0, 110, 50]]
    assert not len(task.answer(0 * cells, SIZE).classes)


@pytest.mark.parametrize(("box", "shape"), [(200, (256, 320, 3)), (40, (352, 480, 3)), (5, (480, 640, 3))])
def test_small_boxes_get_a_larger_input(shapes, box, shape):
    data = open_data(shapes)
    data.splits["train"].labels[:] = Detect("a").collect([Boxes.from_pixels([0, 0, box, box], [0], (870, 1160))] * 120)
    assert Detect.fields_for(data)["preprocessing"].shape == shape


@pytest.mark.parametrize("settings", [{"mixup": 0.2}, {"recipe": "paper"}, {"resize": "crop"}])
def test_settings_for_labels_are_refused(shapes, tmp_path, settings):
    with pytest.raises(kr.UserError, match=r"finds objects|detect recipe"):
        kr.train(shapes, tmp_path, **SMALL_DETECTOR | settings)


def test_a_model_and_data_of_different_tasks_are_refused(detector_run, photo_run, photos, shapes):
    with pytest.raises(kr.UserError, match="is a detector, and the data has no boxes"):
        kr.evaluate(detector_run, photos)
    with pytest.raises(kr.UserError, match="the data has boxes"):
        kr.evaluate(photo_run, shapes)
