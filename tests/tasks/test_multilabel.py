"""Several labels an image, through every command."""

import csv
import json

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.config.data import SplitOptions
from keras_resnet.data.cache import with_signatures
from keras_resnet.data.sources import open_data
from keras_resnet.data.splitting import split_for_training
from keras_resnet.data.targets import class_counts
from keras_resnet.models.introspection import record_of
from keras_resnet.serving.session import ServedModel
from keras_resnet.tasks import task_of_reply
from keras_resnet.tasks.multilabel import MultiLabel

NAMES = ("red", "green", "<blue>")
SETTINGS = {"stages": "1", "width": 0.5, "epochs": 10, "batch_size": 16}


def squares(count, seed):
    """Each label is a square of its colour, somewhere in its own third of the image."""
    rng = np.random.default_rng(seed)
    images, marks = rng.integers(0, 60, (count, 12, 12, 3), np.uint8), rng.random((count, 3)) < 0.4
    for image, label in np.argwhere(marks):
        left = rng.integers(8)
        images[image, 4 * label : 4 * label + 4, left : left + 4, label] = 255
    return images, marks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("squares")
    for part, count in ("train", 200), ("test", 40):
        rows = ["image,tags"]
        for number, (image, marks) in enumerate(zip(*squares(count, count), strict=True)):
            Image.fromarray(image).save(root / f"{part}{number:03}.png")
            rows.append(f"{part}{number:03}.png,{';'.join(np.compress(marks, NAMES))}")
        (root / f"{part}.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    return kr.train(folder, tmp_path_factory.mktemp("run"), weights="none", **SETTINGS)


def test_scores_equal_scikit_learns():
    rng = np.random.default_rng(0)
    targets = rng.random((80, 4)) < (0.5, 0.2, 0.05, 0)
    probabilities = (rng.random((80, 4)) * 0.7 + 0.3 * targets).round(1)
    scores, predicted = MultiLabel("abcd", [0.45] * 4).score(probabilities, targets), probabilities > 0.45
    assert scores["map"] == pytest.approx(average_precision_score(targets[:, :3], probabilities[:, :3]))
    assert scores["micro_f1"] == pytest.approx(f1_score(targets, predicted, average="micro"))
    assert scores["macro_f1"] == pytest.approx(f1_score(targets[:, :3], predicted[:, :3], average="macro"))
    assert scores["map_interval"][0] < scores["map"] < scores["map_interval"][1]
    assert scores["classes"][3]["average_precision"] is None


def test_a_threshold_lies_in_the_gap_with_the_best_f1():
    probabilities, targets = np.tile([[0.05], [0.1], [0.2], [0.3]], 2), np.array([[0, 0], [0, 0], [1, 0], [1, 0]])
    assert MultiLabel("ab").calibrated(probabilities, targets).get("thresholds") == pytest.approx((0.15, 0.5))


def test_arrays_are_split_over_every_label():
    marks = np.random.default_rng(0).random((600, 3)) < (0.5, 0.2, 0.02)
    data = open_data((squares(600, 0)[0], marks))
    data = split_for_training(
        data.with_splits(train=with_signatures(data.splits["train"])), 0, SplitOptions(val_fraction=0.25)
    )
    assert data.task == "multilabel"
    np.testing.assert_allclose(class_counts(data.splits["val"].labels, 3) / marks.sum(0), 0.25, atol=0.04)


def test_a_run_learns_and_stores_its_thresholds(run, folder, capsys):
    assert run.metrics["test_map"] > 0.98 and run.metrics["test"]["macro_f1"] > 0.95
    model = keras.saving.load_model(run.folder / "model.keras")
    assert (record_of(model).task, record_of(model).thresholds) == ("multilabel", run.record.model.thresholds)
    images = squares(4, 1)[0]
    np.testing.assert_allclose(kr.ResNet(weights=run)(images), model(images), atol=1e-5)
    page = (run.folder / "report.html").read_text()
    assert "Test mAP" in page and "&lt;blue&gt;" in page and "<blue>" not in page

    assert main(["evaluate", str(run.folder), "--data", str(folder), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert all(
        result[key] == pytest.approx(run.metrics["test"][key]) for key in ("map", "micro_f1", "macro_f1", "count")
    )


def test_predict_gives_the_labels_that_apply(run, folder, tmp_path, capsys):
    files = sorted(map(str, folder.glob("test*.png")))
    assert main(["predict", str(run.folder), *files, "--json", "--top", "1", "--csv", str(tmp_path / "a.csv")]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    right = [
        set(row["labels"]) == set(np.compress(marks, NAMES))
        for row, marks in zip(rows, squares(40, 40)[1], strict=True)
    ]
    assert np.mean(right) >= 0.9 and {len(row["labels"]) for row in rows} >= {0, 1, 2}
    assert {tuple(row) for row in rows} == {("file", "labels", "scores")}
    table = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [row["label"] for row in table] == [";".join(row["labels"]) for row in rows]


@pytest.mark.parametrize("kind", ["savedmodel", "onnx", "litert"])
def test_exports_score_as_the_run_does(run, folder, tmp_path, kind):
    version = kr.export(run, tmp_path, format=kind)
    result = kr.evaluate(version, folder)
    assert all(result[key] == pytest.approx(run.metrics["test"][key], abs=1e-4) for key in ("map", "macro_f1"))
    if kind == "savedmodel":
        file, classifier = folder / "test001.png", kr.load(run)
        served = ServedModel(version)(image_bytes=[file.read_bytes(), b"bad"])
        expected = classifier.task.prediction(classifier.predict(file)[0], 5)["labels"]
        assert task_of_reply(served) is MultiLabel and served["count"].tolist() == [len(expected), 0]
        assert [name.decode() for name in served["labels"].ravel() if name] == expected


@pytest.mark.usefixtures("in_process")
def test_a_search_ranks_by_map(folder, tmp_path):
    search = kr.tune(folder, tmp_path, weights="none", shortcuts="A", learning_rates="1e-6,0.08", **SETTINGS)
    idle, good = search.trials
    assert good["val_map"] > idle["val_map"] and search.best["name"] == good["name"] and search.best["test_map"] > 0.98
    assert "Validation mAP" in (tmp_path / "report.html").read_text()


def test_fine_tuning_from_one_class_an_image(digits_run, tmp_path):
    images, marks = squares(150, 0)
    data = images[..., :1], marks[:, [0, 0]] ^ [False, True] & marks[:, [1]]
    run = kr.train(data, tmp_path, weights=digits_run, epochs=1)
    assert (run.record.task, run.record.settings.recipe.name) == ("multilabel", "finetune")
    assert run.metrics["val"]["classes"][0]["average_precision"] > 0.95


def test_a_model_of_one_class_an_image_refuses_such_data(digits_run):
    with pytest.raises(kr.UserError, match="several labels an image"):
        kr.evaluate(digits_run, squares(9, 0))


def test_unsure_cells_are_not_learnt_as_absent(tmp_path):
    (images, marks), (new, truth) = squares(200, 0), squares(40, 1)
    # Most red squares are marked as unsure, so reading -1 as "absent" would teach that they aren't red.
    cells = np.where(marks & (np.arange(3) == 0) & (np.arange(200) % 3 > 0)[:, None], -1, marks.astype(int))
    run = kr.train((images, cells), tmp_path / "run", **SETTINGS)
    assert kr.load(run).predict(new)[truth[:, 0], 0].mean() > 0.7
    assert run.metrics["val_map"] > 0.95 and run.metrics["val"]["classes"][0]["unsure"] > 0
    with pytest.raises(kr.UserError, match="changed or relabelled"):
        kr.train((images, np.maximum(cells, 0)), run.folder, **SETTINGS)
