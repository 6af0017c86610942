import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import top_k_accuracy_score

import keras_resnet as kr
from keras_resnet.data.sources import open_data
from keras_resnet.data.views import ten_crops, whole_view
from keras_resnet.inference.explain import grad_cam
from keras_resnet.inference.predictor import Predictor
from keras_resnet.models.network import any_size
from tests.helpers import classify, first_labels, write_photos


def test_top_k_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 8, 300)
    probabilities = rng.random((300, 8)) + 0.3 * np.eye(8)[labels]
    result = classify(8).score(probabilities, np.eye(8)[labels])
    assert [result["top1"], result["top5"]] == [top_k_accuracy_score(labels, probabilities, k=k) for k in (1, 5)]


@pytest.mark.filterwarnings("error")
def test_scores_of_classes_that_are_absent_or_never_predicted():
    result = classify("abcde").score(np.eye(5)[[1, 1, 1, 4]], np.eye(5)[[1, 1, 3, 1]])
    assert result["top1_interval"] == pytest.approx([0.15, 0.85], abs=1e-4)
    assert [(row["name"], row["precision"], row["recall"], row["count"]) for row in result["classes"]] == [
        ("b", 2 / 3, 2 / 3, 3),
        ("d", None, 0, 1),
        ("e", 0, None, 0),
    ]


def test_evaluate_repeats_the_runs_own_score(digits_run, photo_run, photos):
    for run, data in (digits_run, "digits"), (photo_run, photos):
        result = kr.evaluate(run, data)
        assert (result["split"], result["count"]) == ("test", run.metrics["test"]["count"])
        assert result["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-3)


def test_classes_are_matched_by_name(photo_run, tmp_path):
    write_photos(tmp_path, 3, seed=7)
    shutil.rmtree(tmp_path / "=red & <b>")
    (tmp_path / "green/cut.jpg").write_bytes((tmp_path / "green/0.jpg").read_bytes()[:700])
    result = kr.evaluate(photo_run, tmp_path)
    assert (result["split"], result["count"], result["top1"], list(result["left_out"])) == (
        "all",
        6,
        1,
        ["green/cut.jpg"],
    )
    (tmp_path / "green").rename(tmp_path / "lilac")
    with pytest.raises(kr.UserError, match="no class 'lilac'"):
        kr.evaluate(photo_run, tmp_path)


@pytest.mark.parametrize("options", [{"crops": 10}, {"multi_scale": True}])
def test_several_views_are_averaged_and_count_each_image_once(photo_run, photos, options):
    model, test = any_size(photo_run.load_model()), open_data(photos).splits["test"]
    preprocessing, losses = photo_run.record.preprocessing, []
    for index, label in enumerate(first_labels(test)):
        # The paper's five shorter sides, scaled from 224 pixels to this model's 72.
        scales = [whole_view(test.image(index), preprocessing, side)[None] for side in (72, 82, 123, 154, 206)]
        batches = [ten_crops(test.image(index), preprocessing)] if "crops" in options else scales
        losses.append(-np.log(np.concatenate([model(batch) for batch in batches]).mean(0)[label]))
    result = kr.evaluate(photo_run, photos, **options)
    assert (result["count"], result["loss"]) == (12, pytest.approx(np.mean(losses), rel=1e-4))


def test_an_ensemble_averages_by_class_name(digits_run):
    first = kr.load(digits_run)
    flatter = keras.ops.softmax(first.model.get_layer("logits").output / 3)
    second = Predictor.of(
        keras.Model(first.model.input, flatter[:, ::-1]), first.interface.replace(class_names=first.class_names[::-1])
    )
    test = open_data("digits").splits["test"]
    mean = (first.predict(test) + second.predict(test)[:, ::-1]) / 2
    expected = -np.log(mean[np.arange(len(test)), first_labels(test)]).mean()
    assert kr.evaluate([first, second], "digits")["loss"] == pytest.approx(expected, rel=1e-5)


def test_grad_cam_equals_its_definition(digits_run):
    model, views = digits_run.load_model(), open_data("digits").splits["test"].store[:2]
    with tf.GradientTape() as tape:
        maps, logits = keras.Model(model.input, [model.get_layer(n).output for n in ("stage2", "logits")])(views)
        target = logits[0, 0] + logits[1, 1]
    heat = np.maximum((maps * tf.reduce_mean(tape.gradient(target, maps), (1, 2), True)).numpy().sum(-1), 0)
    np.testing.assert_allclose(
        grad_cam(model, views, np.array([0, 1])), heat / heat.max((1, 2), keepdims=True), atol=1e-4
    )


def test_compare_scores_the_images_and_groups_that_evaluate_does(photo_run, photos, tmp_path):
    """Four new photos of each class, two of them twice, and one that the run was trained on."""
    write_photos(tmp_path, 4, seed=7)
    for file in sorted(tmp_path.glob("*/[01].jpg")):
        shutil.copy(file, file.with_name(f"again-{file.name}"))
    trained_on = photos / photo_run.split["train"][0]
    shutil.copy(trained_on, tmp_path / trained_on.parent.name / "old.jpg")
    alone, result = kr.evaluate(photo_run, tmp_path), kr.compare([photo_run, photo_run], tmp_path)
    assert (alone["count"], alone["fitted_left_out"]) == (result["count"], result["fitted_left_out"]) == (18, 1)
    assert alone["groups"] == result["shared_groups"] <= 12
    for key in "groups", "top1", "top1_interval", "macro_f1_interval", "classes":
        assert result["models"][0][key] == alone[key]


def test_the_test_images_that_a_run_left_out_stay_out_on_its_own_data_alone(photo_run, photos, tmp_path):
    file = shutil.copytree(photo_run.folder, tmp_path / "run") / "run.json"
    record, related = json.loads(file.read_bytes()), {"test/green/0.jpg": "in one group with Train/green/0.jpg (train)"}
    record["data"]["left_out"] |= related
    file.write_text(json.dumps(record))
    own = kr.evaluate(file.parent, photos)
    assert (own["count"], own["left_out"]) == (11, related)
    write_photos(tmp_path / "other/train", 1, seed=5)
    write_photos(tmp_path / "other/test", 2, seed=6)
    assert kr.evaluate(file.parent, tmp_path / "other")["count"] == 6
