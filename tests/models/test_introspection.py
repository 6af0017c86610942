"""The last Dense layer, and heads that end in a Rescaling layer."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_resnet as kr
from keras_resnet.config.model import ClassNames, ModelInterface
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.models.introspection import classifier_record, last_dense, output_paths
from keras_resnet.tasks import TASKS, MultiLabel
from tests.helpers import logits_of, stripes

PIXELS, LABELS = stripes(8)


class Scaled(MultiLabel):
    name = "scaled"

    @property
    def activation(self):
        return layers.Rescaling(10, -3, name="predictions", dtype="float32")


@pytest.fixture
def names(monkeypatch):
    monkeypatch.setitem(TASKS, Scaled.name, Scaled)
    preprocessing = Preprocessing(height=8, width=8, channels=1)
    return ClassNames(ModelInterface(task=Scaled.name, class_names=("age",), preprocessing=preprocessing))


def test_the_last_dense_layer_comes_with_its_input_and_what_follows():
    dense, after = layers.Dense(2), [layers.Rescaling([2, 3], 1), layers.Dropout(0.1), layers.Rescaling(10, -1)]
    model = keras.Sequential([keras.Input((4,)), layers.Dense(5), dense, *after])
    path = last_dense(model)
    assert (path.layer, path.inputs[0].shape, list(path.after)) == (dense, (None, 5), after)
    assert [each.tolist() for each in path.rescaling] == [[20, 30], [9, 9]]
    softmax = layers.Softmax()
    assert output_paths(keras.Sequential([keras.Input((4,)), model, softmax]))[0].after == (*after, softmax)
    with pytest.raises(kr.UserError, match="must end in one Dense"):
        last_dense(keras.Sequential([keras.Input((4,)), dense.from_config({"units": 2}), layers.ReLU()]))


@pytest.mark.parametrize("options", [{}, {"classifier_activation": None}])
def test_a_head_with_one_output_answers_in_its_units_also_as_weights(names, options):
    model = kr.ResNet([1], width=0.125, class_names=names, **options)
    np.testing.assert_allclose(model(PIXELS), 10 * logits_of(model)(PIXELS) - 3, rtol=1e-5)
    np.testing.assert_allclose(kr.ResNet(weights=model)(PIXELS), model(PIXELS), rtol=1e-5)
    assert classifier_record(model).task == "scaled" and classifier_record(logits_of(model)) is None
    with pytest.raises(kr.UserError, match="gives numbers"):
        kr.ResNet([1], class_names=names, classifier_activation="sigmoid")


def test_a_fit_on_bare_numbers_keeps_their_names(names, capsys):
    model = kr.ResNet([1], width=0.125, class_names=names)
    model.compile("sgd", "mae")
    model.fit(PIXELS, LABELS * 7.5 - 1, verbose=0)
    assert classifier_record(model).class_names == ("age",) and "numbered" not in capsys.readouterr().err
