"""Checks that a process on JAX runs too."""

import keras
import numpy as np
from keras import layers
from scipy.special import expit

import keras_resnet as kr
from keras_resnet.inference.explain import grad_cam


def check_nested_backbone():
    keras.utils.set_random_seed(0)
    backbone = kr.ResNet(stages=(1,), family="cifar", width=0.25, include_top=False, input_shape=(8, 8, 3))
    dense = layers.Dense(3, activation="softmax")
    head = keras.Sequential([layers.GlobalAveragePooling2D(), dense])
    model = keras.Sequential([keras.Input((8, 8, 3)), backbone, head])
    views = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    maps = backbone.predict_on_batch(views)
    heat = np.maximum(np.einsum("nhwc,cn->nhw", maps, dense.get_weights()[0][:, :2]), 0)
    assert heat.any()
    expected = heat / np.maximum(heat.max((1, 2), keepdims=True), 1e-12)
    np.testing.assert_allclose(grad_cam(model, views, np.arange(2)), expected, atol=1e-4)
    predictor = kr.load(model, preprocessing={"crop_fraction": None})
    np.testing.assert_allclose(predictor.embed(views), maps.mean((1, 2)), atol=1e-4)
    assert [each.size for each in predictor.explain(views)] == [(224, 224)] * 2
    assert "call" not in vars(dense)


def check_single_unit():
    pixels = np.full((1, 4, 4, 3), 9, np.uint8)
    for activation, applied in ("sigmoid", float), (None, expit):
        model = keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(1, activation)])
        np.testing.assert_allclose(kr.load(model).predict(pixels)[0, 1], applied(float(model(pixels)[0, 0])), atol=1e-5)
