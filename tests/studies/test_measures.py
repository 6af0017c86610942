"""Each measure on a small net whose answer is known."""

import itertools
from dataclasses import replace

import keras
import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.models.network import build
from keras_resnet.pretrained.sources import open_weights
from keras_resnet.pretrained.surgery import grown, without_blocks
from keras_resnet.pretrained.weights import tensors_of
from keras_resnet.studies.instruments import Switchboard, gradient_function, layer_responses
from tests.helpers import randomise, stripes

X, Y = stripes(6)


def small(stages, **options):
    model = kr.ResNet(stages, width=0.125, input_shape=(8, 8, 1), classes=2, classifier_activation=None, **options)
    return randomise(model)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_path_gradients_sum_to_the_full_gradient(version):
    model = small([2, 1], version=version)
    board = Switchboard(model)
    paths = [path for length in range(4) for path in itertools.combinations(board.gates, length)]
    gradients = [board.path_gradient(path, X, Y) for path in paths]
    (whole,) = gradient_function(model, of_weights=False)(X, Y)
    assert len(paths) == 8 and all(np.abs(gradient).max() > 0 for gradient in gradients)
    np.testing.assert_allclose(sum(gradients), whole, atol=1e-5 * np.abs(whole).max())


def test_a_block_with_a_zero_branch_is_dropped_at_no_cost():
    model = small([3])
    for weight in model.get_layer("stage1_block2_bn2").trainable_weights:
        weight.assign(weight * 0)
    board = Switchboard(model)
    whole, idle, busy = (board.without(dropped, X, Y)["loss"] for dropped in ([], [(1, 2)], [(1, 3)]))
    assert idle == pytest.approx(whole, rel=1e-6) and busy != pytest.approx(whole, rel=1e-3)


def test_responses_are_taken_after_batch_norm():
    model = small([1, 1])
    rows = layer_responses(model, X, Y)
    after_norm = keras.Model(model.input, model.get_layer("stage2_block1_bn1").output)(X)
    assert [row["layer"] for row in rows][3] == "stage2_block1_conv1" and len(rows) == 5
    assert rows[3]["deviation"] == pytest.approx(np.std(after_norm), rel=1e-4)
    assert rows[0]["gradient_norm"] == pytest.approx(
        np.linalg.norm(gradient_function(model, of_weights=True)(X, Y)[0]), 1e-4
    )


@pytest.mark.parametrize("options", [{"shortcut": "A"}, {"shortcut": "C"}, {"version": "v2", "block": "bottleneck"}])
def test_a_grown_net_equals_its_parent(digits_run, options):
    weights = open_weights(digits_run)
    architecture = weights.architecture.but(**options)
    parent = randomise(build(architecture, (8, 8, 1), 10, normalisation=weights.normalisation))
    child = grown(replace(weights, architecture=architecture, tensors=tensors_of(parent)), (3, 4))
    assert child.architecture.stages == (3, 4)
    np.testing.assert_allclose(child.model()(X), parent(X), atol=1e-5)


def test_removing_blocks_equals_switching_them_off(digits_run):
    weights = open_weights(digits_run)
    board = Switchboard(weights.model())
    board.without([(1, 2)], X, Y)
    np.testing.assert_allclose(without_blocks(weights, [(1, 2)]).model(activation=None)(X), board.model(X), atol=1e-4)
