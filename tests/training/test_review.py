import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.datasets import load_digits

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.inference.fitted import training_images
from keras_resnet.tasks.multilabel import MultiLabel
from keras_resnet.training import review
from keras_resnet.training.initialization import CarriedHead
from keras_resnet.training.plan import Job
from keras_resnet.training.ridge import fit_ridge
from tests.helpers import COLOURS, classify, picture, write_photos

RED = next(iter(COLOURS))


@pytest.fixture(scope="module")
def planted(photo_run, tmp_path_factory):
    """New photos with two wrong labels, and a head fitted to them."""
    root = tmp_path_factory.mktemp("planted")
    photos = write_photos(root / "photos", 14, seed=5)
    (photos / RED / "0.jpg").rename(photos / "green" / "<red>.jpg")
    (photos / "green" / "1.jpg").rename(photos / "blå" / "green.jpg")
    return kr.train(photos, root / "run", weights=photo_run.folder)


def worst(result):
    return {(each["file"], each["label"], each["suggested"]) for each in result["suspects"][:2]}


PLANTED = {("green/<red>.jpg", "green", RED), ("blå/green.jpg", "blå", "green")}


def test_planted_labels_come_first_in_the_list_and_both_pages(planted, capsys):
    assert main(["review", str(planted.folder), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert worst(result) == PLANTED
    assert (result["count"], result["features"]) == (42, str(planted.folder))
    for page in "report.html", "review.html":
        shown = (planted.folder / page).read_text().split("Probably mislabelled")[1]
        assert "green/&lt;red&gt;.jpg" in shown and "blå/green.jpg" in shown and "<b>=red & <b>" not in shown


def test_layers_that_learnt_the_labels_do_not_judge_them(planted, photo_run, tmp_path, monkeypatch):
    run = kr.train(planted.record.data.source, tmp_path / "run", weights=photo_run.folder, recipe="fast", epochs=1)
    # Two heads, as for more images than one takes.
    monkeypatch.setattr(review, "MAX_IMAGES", 40)
    result = kr.review(run)
    assert (result["features"], result["features_trained_on_labels"]) == (str(photo_run.folder), False)
    assert {file for file, _, _ in PLANTED} <= {each["file"] for each in result["suspects"][:4]}
    assert kr.review(run, weights=run)["features_trained_on_labels"]


def test_a_run_from_scratch_is_judged_by_imagenet_features(hub, tmp_path):
    hub("timm/resnet18.a1_in1k")
    digits = load_digits(n_class=3)
    images, labels = (digits.images[:150] * 15).astype(np.uint8), digits.target[:150]
    labels[[7, 70]] = (labels[[7, 70]] + 1) % 3
    run = kr.train((images, labels), tmp_path / "run", stages=(1,), width=0.25, epochs=1)
    result = kr.review(run, (images, labels))
    assert result["features"] == "timm/resnet18.a1_in1k"
    assert {each["file"].split("[")[1] for each in result["suspects"][:2]} == {"7]", "70]"}


def test_several_labels_rank_by_the_most_doubtful():
    logits, targets = np.array([[1, -1], [2, 1], [-5, 3.0]]), np.array([[1, 0], [1, 0], [1, 1]])
    found = MultiLabel(["a", "b"]).suspects(logits, targets)
    assert [(s.index, s.label, s.suggested) for s in found] == [(2, ["a", "b"], ["b"]), (1, ["a"], ["a", "b"])]


@pytest.fixture(scope="module")
def more_classes(photos, tmp_path_factory):
    """Two of the old photos of each old class, and a new class that sorts among them."""
    root = tmp_path_factory.mktemp("more")
    for name in COLOURS:
        (root / "train" / name).mkdir(parents=True)
        for number in range(2):
            shutil.copy(photos / "Train" / name / f"{number}.jpg", root / "train" / name)
    shutil.copytree(photos / "test", root / "test")
    for seed, part in enumerate(["train"] * 12 + ["test"] * 4):
        (root / part / "dark").mkdir(exist_ok=True)
        Image.eval(picture(80, 80, seed), lambda value: value // 5).save(root / part / "dark" / f"{seed}.jpg")
    return root


def test_a_kept_ridge_head_knows_old_classes_and_compares_with_its_parent(photo_run, more_classes, tmp_path, capsys):
    run = kr.train(more_classes, tmp_path / "run", weights=photo_run.folder)
    assert run.record.settings.carries_head and run.metrics["test_top1"] >= 15 / 16
    held_out = {name.split("/", 1)[1] for name in photo_run.split["val"]}
    unseen = held_out & {f"{name}/{number}.jpg" for name in COLOURS for number in range(2)}
    assert run.metrics["val"]["count"] == 12 + len(unseen)
    assert len(training_images(run).signatures) == len(training_images(photo_run).signatures) + 12 + len(unseen)

    old, new = kr.compare([photo_run, run], more_classes)["models"]
    assert (old["missing_classes"], old["count"], new["missing_classes"], new["count"]) == (["dark"], 12, [], 16)
    assert (old["top1"], new["top1"]) == (photo_run.metrics["test_top1"], run.metrics["test_top1"])
    assert main(["compare", str(photo_run.folder), str(run.folder), "--data", str(more_classes)]) == 0
    assert "lacks dark, and is scored on the rest" in capsys.readouterr().out


def test_gradient_descent_starts_from_the_old_columns(photo_run, more_classes, tmp_path, monkeypatch):
    views = np.stack([kr.load(photo_run).view(np.full((80, 80, 3), each, np.uint8)) for each in COLOURS.values()])
    started, initial_model = [], Job.initial_model

    def noting(job):
        started.append((model := initial_model(job)).predict_on_batch(views))
        return model

    monkeypatch.setattr(Job, "initial_model", noting)
    run = kr.train(more_classes, tmp_path / "run", weights=photo_run.folder, recipe="fast", epochs=1)
    old = started[0][:, [run.class_names.index(name) for name in photo_run.class_names]]
    np.testing.assert_allclose(old / old.sum(1, keepdims=True), kr.load(photo_run).predict(views), atol=1e-4)


def test_a_prior_carries_what_two_images_cannot_teach():
    rng, task = np.random.default_rng(0), classify(4)
    centres = rng.normal(0, 0.35, (4, 100))

    def sample(counts):
        labels = np.repeat(np.arange(len(counts)), counts)
        return centres[labels] + rng.normal(size=(len(labels), 100)), np.eye(len(counts))[labels]

    old = fit_ridge(classify(3), *sample([200] * 3), np.ones(600))
    (x, y), (test_x, test_y) = sample([2, 2, 2, 40]), sample([100, 100, 100, 0])
    prior = CarriedHead(task.centred(old.kernel), task.centred(old.bias), [0, 1, 2], [0, 1, 2]).ridge_prior(x, y)
    fresh, kept = (fit_ridge(task, x, y, y @ (11.5 / y.sum(0)), prior=each) for each in (None, prior))
    assert task.hits(kept.logits(test_x), test_y).mean() > task.hits(fresh.logits(test_x), test_y).mean() + 0.2


def test_the_paired_test_is_mcnemars(digits_run):
    damaged = kr.load(digits_run)
    kernel, bias = damaged.model.get_layer("logits").get_weights()
    damaged.model.get_layer("logits").set_weights([kernel, bias - 100 * (np.arange(10) == 3)])
    worse, best = kr.compare([damaged, digits_run], "digits")["models"]
    test = worse["against_best"]
    lost, won = test["only_best_right"], test["only_this_right"]
    assert best["against_best"] is None and not test["tied"] and best["latency_ms"] > 0
    assert lost - won == round((best["top1"] - worse["top1"]) * best["count"])
    assert test["p_value"] == pytest.approx(stats.binomtest(won, lost + won).pvalue, abs=1e-6)
