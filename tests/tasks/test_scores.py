"""Scores that can be believed: on rare classes, on groups of images, and with labels that are unsure."""

import json
import pickle

import keras
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import keras_resnet as kr
from keras_resnet.cli.train import print_run
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.augmentation import Samples, keras_layers
from keras_resnet.data.targets import Labels, as_targets, balancing_weights, multi_hot, only, renumbered
from keras_resnet.search import ranking
from keras_resnet.tasks.multilabel import MultiLabel
from keras_resnet.training.ridge import fit_ridge
from tests.helpers import TINY, classify


def answers(labels, right, classes=2):
    return np.eye(classes)[np.where(right, labels, (labels + 1) % classes)], np.eye(classes)[labels]


def test_the_scores_of_a_rare_class_are_scikit_learns_and_the_baseline_is_said():
    labels = np.repeat([0, 1, 2], [180, 12, 8])
    predicted, targets = answers(labels, np.random.default_rng(0).random(200) < np.where(labels, 0.5, 0.85), 3)
    scores, guesses = classify(3).score(predicted, targets), predicted.argmax(1)
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, guesses))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(labels, guesses, average="macro"))
    assert scores["majority"] == 0.9 and "90.00% accurate: more accurate than the model" in classify(3).baseline(scores)
    wilson = stats.binomtest(int((guesses[labels == 2] == 2).sum()), 8).proportion_ci(method="wilson")
    assert scores["classes"][2]["recall_interval"] == pytest.approx(list(wilson))
    assert json.loads(json.dumps(scores)) == scores


def test_three_right_images_of_a_class_leave_balanced_accuracy_in_doubt():
    scores = classify(2).score(*answers(np.repeat([0, 1], [500, 3]), True))
    assert scores["balanced_accuracy"] == 1 and scores["balanced_accuracy_interval"][0] < 0.75


@pytest.mark.parametrize("metric", ["top1", "balanced_accuracy"])
def test_intervals_hold_their_level_where_a_clips_frames_agree(metric):
    rng, clips, covered = np.random.default_rng(0), np.repeat(np.arange(30), 10), []
    for _ in range(60):
        scored = answers(clips % 2, rng.random(300) < rng.beta(0.7, 0.3, 30)[clips])
        found = (classify(2).score(*scored, groups)[f"{metric}_interval"] for groups in (clips.astype(str), None))
        covered.append([low <= 0.7 <= high for low, high in found])
    by_groups, by_images = np.mean(covered, 0)
    assert by_groups >= 0.9 and by_images < 0.75


@pytest.mark.parametrize("metric", ["top1", "balanced_accuracy", "macro_f1"])
def test_a_lead_of_two_clips_is_a_tie_however_many_frames_they_have(metric):
    clips = np.repeat(np.arange(12), 25)

    def test(groups):
        sides = (answers(clips % 2, right) for right in (clips >= 1, clips >= 3))
        evidence = ({300: [ranking.resample(classify(2), metric, *side, groups)]} for side in sides)
        return ranking.paired_test(*evidence, 1)

    grouped = test(clips.astype(str))
    assert grouped["tied"] and grouped["groups"] == 12 and not test(None)["tied"]


def test_the_test_of_balanced_accuracy_weighs_the_rare_images():
    labels, index = np.repeat([0, 1], [300, 10]), np.arange(310)

    def p_value(rare_images_won):
        sides = (answers(labels, right) for right in (index >= 12, index < 310 - rare_images_won))
        evidence = ({310: [ranking.resample(classify(2), "balanced_accuracy", *side)]} for side in sides)
        return ranking.paired_test(*evidence, 1)["p_value"]

    assert p_value(3) == pytest.approx(1 / 8, abs=0.01) and p_value(8) < 0.01


def test_imbalanced_data_is_ranked_by_balanced_accuracy_and_the_summary_says_so(tmp_path, capsys):
    # Noise, so no model beats the baseline.
    x, y = np.random.default_rng(0).integers(256, size=(100, 8, 8, 3), dtype=np.uint8), np.repeat([0, 1], [90, 10])
    options = {"epochs": 1, "precision": "float32", "val_fraction": 0.2, **TINY}
    run = kr.train((x, y), tmp_path / "run", **options)
    assert run.metrics["metric"] == run.record.settings.metric == "balanced_accuracy" and "val_top1" in run.metrics
    print_run(run)
    shown = capsys.readouterr().out
    assert shown.startswith("Validation balanced accuracy: ") and "always answering '0' is 90.00% accurate" in shown
    assert "classes are imbalanced" in shown and "recall's 95% interval" in shown
    assert "Majority baseline" in (run.folder / "report.html").read_text()
    with pytest.raises(kr.UserError, match="metric was balanced_accuracy and is now top1"):
        kr.train((x, y), run.folder, metric="Accuracy", **options)
    with pytest.raises(kr.UserError, match="Choose one of: accuracy, balanced_accuracy, macro_f1"):
        kr.train((x, y), tmp_path / "other", metric="map")

    models = [kr.load(run), kr.load(run)]
    for model, bias in zip(models, ([9.0, 0], [0, 9.0]), strict=True):
        model.model.get_layer("logits").set_weights(
            [0 * model.model.get_layer("logits").kernel.numpy(), np.array(bias)]
        )
    usual, asked = (kr.compare(models[::-1], (x, y), metric=metric) for metric in (None, "accuracy"))
    assert (usual["metric"], asked["metric"], asked["best"]) == ("balanced_accuracy", "top1", str(run.folder))
    assert [each["models"][0]["against_best"] is None for each in (usual, asked)] == [True, False]


def test_calibration_is_not_bounded_by_the_small_scores_of_many_classes():
    rng, labels = np.random.default_rng(0), np.arange(1200) % 400
    features = rng.normal(size=(400, 24))[labels] + 0.15 * rng.normal(size=(1200, 24))
    task, targets = classify(400), np.eye(400)[labels]
    logits = fit_ridge(task, features, targets, np.ones(1200)).out_of_fold
    losses = [task.losses(task.activate(factor * logits), targets).mean() for factor in (1, 0.7, 1.5, 4)]
    assert losses[0] < min(losses[1:]) + 0.01


def test_validation_f1_is_not_flattered_by_its_thresholds():
    rng = np.random.default_rng(0)
    targets = (rng.random((4040, 30)) < 0.2).astype(float)
    probabilities = stats.norm.cdf(targets + rng.normal(size=targets.shape) - 1)
    val, names = (probabilities[:40], targets[:40]), list(map(str, range(30)))
    task = MultiLabel(names, MultiLabel(names).calibrated(*val).get("thresholds"))
    new = task.measure(probabilities[40:], targets[40:], "macro_f1")
    assert task.measure(*val, "macro_f1") > new + 0.07
    assert task.for_validation(*val, None).score(*val)["macro_f1"] < new + 0.02


@pytest.fixture
def partly_known():
    """Features, and targets in which a fifth of the cells of two labels are unsure."""
    rng = np.random.default_rng(0)
    truth = (rng.random((120, 3)) < 0.4).astype(np.float32)
    features = np.column_stack([truth, np.zeros((120, 5))]) + 0.5 * rng.normal(size=(120, 8))
    return features, np.where(rng.random((120, 3)) < [0.2, 0.2, 0], -1, truth)


def test_labels_keep_what_is_unsure():
    labels = pickle.loads(pickle.dumps(as_targets([Labels([0], [2]), Labels([], [0, 1]), [1]])))
    assert multi_hot(labels, 3).tolist() == [[1, 0, -1], [-1, -1, 0], [0, 1, 0]]
    assert multi_hot(renumbered(only(labels, {0, 2}), {0: 1, 2: 0}), 2).tolist() == [[-1, 1], [0, -1], [0, 0]]
    assert balancing_weights(multi_hot(labels, 3)).tolist() == [1, 1, 1]


def test_no_score_depends_on_the_answers_for_unsure_cells(partly_known):
    (features, targets), task = partly_known, MultiLabel("abc")
    found = []
    for answer in 0.01, 0.99:
        scored = np.where(targets < 0, answer, stats.norm.cdf(features[:, :3] - 0.5)), targets
        asked = (task.score, task.epoch_metrics, task.calibrated)
        found.append([each(*scored) for each in asked] + [task.hits(*scored).tolist(), task.mistakes(*scored, 200)])
        found[-1].append(task.suspects(task.logits(scored[0]), targets))
    assert found[0] == found[1]
    known, first = targets[:, 0] >= 0, found[0][0]["classes"][0]
    expected = metrics.average_precision_score(targets[known, 0], features[known, 0])
    assert first["average_precision"] == pytest.approx(expected) and first["unsure"] == (~known).sum()
    assert found[0][0]["loss"] == pytest.approx(metrics.log_loss(targets[targets >= 0], scored[0][targets >= 0]))


def test_the_ridge_head_fits_a_label_on_the_images_that_know_it(partly_known):
    from sklearn.linear_model import Ridge

    features, targets = partly_known
    head = fit_ridge(MultiLabel("abc"), features, targets, np.ones(120), penalties=[0.3])
    x = np.column_stack([(features - features.mean(0)) / np.sqrt(features.var(0).sum()), np.ones(120)])
    for label, column in enumerate(targets.T):
        expected = Ridge(0.3, fit_intercept=False).fit(x[column >= 0], column[column >= 0]).predict(x)
        assert np.corrcoef(head.logits(features)[:, label], expected)[0, 1] == pytest.approx(1, abs=1e-7)
        calibrated = MultiLabel("abc").activate(head.out_of_fold)[column >= 0, label]
        assert calibrated.mean() == pytest.approx(column[column >= 0].mean(), abs=0.01)


def test_the_loss_and_its_metric_pass_over_unsure_cells(partly_known):
    (features, targets), task = partly_known, MultiLabel("ab")
    logits, known = (features[:, :3] - 0.5).astype(np.float32), targets >= 0
    stock = keras.losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.1)(targets[known], logits[known])
    assert float(task.training_loss(0.1)["loss"](targets, logits)) == pytest.approx(
        float(stock) * known.mean(), rel=1e-5
    )
    accuracy = task.training_loss()["metrics"][0](*map(keras.ops.convert_to_tensor, (targets, logits)))
    assert float(accuracy) == pytest.approx(((logits > 0) == targets)[known].mean())


@pytest.mark.parametrize("mixer", ["mixup", "cutmix"])
def test_a_blend_with_an_unsure_label_is_unsure(mixer):
    recipe = Recipe.model_construct(**{mixer: 1.0})
    targets = np.column_stack([np.arange(32) % 2, np.where(np.arange(32) % 4, 1, -1)]).astype(np.float32)
    mixed = keras_layers(Samples(np.zeros((32, 8, 8, 3), np.uint8), targets), recipe, np.random.default_rng(0)).targets
    assert set(mixed[:, 1].round(5).tolist()) == {-1, 1} and (mixed[:, 1] < 0).sum() > 8
    assert ((mixed[:, 0] > 0) & (mixed[:, 0] < 1)).any()
