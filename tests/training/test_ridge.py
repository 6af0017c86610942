import numpy as np
import pytest
from sklearn.linear_model import Ridge

from keras_resnet.data.targets import balancing_weights
from keras_resnet.tasks.multilabel import MultiLabel
from keras_resnet.training.ridge import fit_ridge
from tests.helpers import classify


def draw(labels, seed, width=4, gap=1.5):
    return 50 + 7 * (np.random.default_rng(seed).normal(size=(len(labels), width)) + gap * np.eye(width)[labels])


@pytest.mark.parametrize("width", [5, 80])
def test_out_of_fold_logits_are_those_of_refitting_without_the_unit(width):
    labels, units, task = np.arange(40) % 3, np.r_[np.arange(30), [50] * 6, [60] * 4], classify(3)
    features, targets, weights = draw(labels, 0, width), np.eye(3)[labels], np.linspace(0.5, 2, 40)
    head = fit_ridge(task, features, targets, weights, groups=units, penalties=[0.3])
    x = np.column_stack([(features - features.mean(0)) / np.sqrt(features.var(0).sum()), np.ones(40)])

    def scores(rows):
        return Ridge(0.3, fit_intercept=False).fit(x[rows], targets[rows], weights[rows]).predict(x)

    expected = np.array([scores(units != unit)[row] for row, unit in enumerate(units)])
    slope = task.ridge_calibration(expected, targets)[0]
    np.testing.assert_allclose(head.out_of_fold, slope * expected, atol=1e-3)
    np.testing.assert_allclose(head.logits(features), slope * scores(units >= 0), atol=1e-3)


def test_copies_of_noise_score_at_chance_only_when_left_out_together():
    labels, units = np.tile(np.arange(100) % 2, 2), np.tile(np.arange(100), 2)
    data = classify(2), np.tile(draw(labels[:100], 0, 300, gap=0), (2, 1)), np.eye(2)[labels], np.ones(200)
    alone, together = ((fit_ridge(*data, groups=u).out_of_fold.argmax(1) == labels).mean() for u in (None, units))
    assert alone == 1 and together < 0.62


@pytest.mark.parametrize("task", [classify(4), MultiLabel("abcd")])
def test_probabilities_are_calibrated_on_new_images(task):
    labels, new = np.arange(400) % 4, np.arange(8000) % 4
    head = fit_ridge(task, draw(labels, 0, 200, 2.5), np.eye(4)[labels], np.ones(400))
    probabilities, truth = task.activate(head.logits(draw(new, 1, 200, 2.5))), np.eye(4)[new]
    for low in 0.1, 0.4, 0.7:
        inside = (probabilities > low) & (probabilities <= low + 0.3)
        assert probabilities[inside].mean() == pytest.approx(truth[inside].mean(), abs=0.06)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_head_does_not_neglect_a_rare_class(classes):
    labels = np.concatenate([np.zeros(12, int), np.repeat(np.arange(1, classes), 300)])
    targets, recall = np.eye(classes)[labels], []
    for weights in balancing_weights(targets, targets.sum(0)), np.ones(len(labels)):
        head = fit_ridge(classify(classes), draw(labels, 0), targets, weights)
        recall.append((head.logits(draw(np.zeros(500, int), 1)).argmax(1) == 0).mean())
    assert recall[0] > 0.65 > recall[1]
