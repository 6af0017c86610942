"""Each measure on a small net whose answer is known."""

import itertools
from dataclasses import replace

import keras
import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.models.introspection import record_of
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.models.pretrained.weights import grown, tensors_of, without_blocks
from keras_resnet.studies.trained_model import GatedModel, gradient_function, layer_responses
from tests.helpers import classify, logits_of, model_of, randomise, stripes

X, Y = stripes(6)[0], np.eye(2, dtype="float32")[stripes(6)[1]]
TASK = classify(2)


def with_gates(model):
    return GatedModel(model, record_of(model).architecture, classify(model.output_shape[1]))


def small(stages, **options):
    model = kr.ResNet(stages, width=0.125, input_shape=(8, 8, 1), classes=2, classifier_activation=None, **options)
    return randomise(model)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_path_gradients_sum_to_the_full_gradient(version):
    model = small([2, 1], version=version)
    gated = with_gates(model)
    paths = [path for length in range(4) for path in itertools.combinations(gated.gates, length)]
    gradients = [gated.path_gradient(path, X, Y) for path in paths]
    (whole,) = gradient_function(model, TASK, of_weights=False)(X, Y)
    assert len(paths) == 8 and all(np.abs(gradient).max() > 0 for gradient in gradients)
    np.testing.assert_allclose(sum(gradients), whole, atol=1e-5 * np.abs(whole).max())


def test_a_block_with_a_zero_branch_is_dropped_at_no_cost():
    model = small([3])
    for weight in model.get_layer("stage1_block2_bn2").trainable_weights:
        weight.assign(weight * 0)
    gated = with_gates(model)
    whole, idle, busy = (gated.without(dropped, X, Y)["loss"] for dropped in ([], [(1, 2)], [(1, 3)]))
    assert idle == pytest.approx(whole, rel=1e-6) and busy != pytest.approx(whole, rel=1e-3)


def test_responses_are_taken_after_batch_norm():
    model = small([1, 1])
    rows = layer_responses(model, TASK, X, Y)
    after_norm = keras.Model(model.input, model.get_layer("stage2_block1_bn1").output)(X)
    assert [row["layer"] for row in rows][3] == "stage2_block1_conv1" and len(rows) == 5
    assert rows[3]["deviation"] == pytest.approx(np.std(after_norm), rel=1e-4)
    assert rows[0]["gradient_norm"] == pytest.approx(
        np.linalg.norm(gradient_function(model, TASK, of_weights=True)(X, Y)[0]), 1e-4
    )


@pytest.mark.parametrize("options", [{"shortcut": "A"}, {"shortcut": "C"}, {"version": "v2", "block": "bottleneck"}])
def test_a_grown_net_equals_its_parent(digits_run, options):
    weights = open_weights(digits_run)
    weights = weights.changed(architecture=weights.record.architecture.replace(**options))
    parent = randomise(classify(10).build(weights.record))
    child = grown(replace(weights, tensors=tensors_of(parent)), (3, 4))
    assert child.record.architecture.stages == (3, 4)
    np.testing.assert_allclose(model_of(child)(X), parent(X), atol=1e-5)


def test_removing_blocks_equals_switching_them_off(digits_run):
    weights = open_weights(digits_run)
    gated = with_gates(model_of(weights))
    gated.without([(1, 2)], X, np.eye(10)[:6])
    np.testing.assert_allclose(logits_of(model_of(without_blocks(weights, [(1, 2)])))(X), gated.model(X), atol=1e-4)
