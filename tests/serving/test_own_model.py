"""The class names and preprocessing that an export takes from a Keras model."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_resnet as kr
from keras_resnet.inference.own_model import own_interface
from keras_resnet.models.introspection import record_of


def test_a_runs_classes_and_preprocessing_survive_saving_and_reach_the_export(photo_run, photos, tmp_path):
    kr.ResNet(weights=photo_run).save(tmp_path / "model.keras")
    model, run = keras.saving.load_model(tmp_path / "model.keras"), photo_run.record
    assert record_of(model) == record_of(photo_run.load_model()) == run.model
    exported, files = kr.load(kr.export(model, tmp_path / "out", format="onnx")), sorted(photos.glob("test/*/*.jpg"))
    assert (tuple(exported.class_names), exported.preprocessing) == (run.class_names, run.preprocessing)
    np.testing.assert_allclose(exported.predict(files), kr.load(photo_run).predict(files), atol=1e-4)


def test_imagenets_classes_and_preprocessing_are_exported_at_the_models_size(hub):
    weights = hub("timm/resnet18.a1_in1k")
    model = kr.ResNet18(weights="imagenet", input_shape=(160, 160, 3))
    interface = own_interface(model, None, {})
    assert (interface.class_names[1], record_of(model).licence) == ("goldfish, Carassius auratus", "apache-2.0")
    assert interface.preprocessing == weights.record.preprocessing.replace(height=160, width=160)


@pytest.fixture(scope="module")
def network(photo_run):
    return kr.ResNet(weights=photo_run)


def around(network, ending):
    images = keras.Input(network.input_shape[1:])
    return keras.Model(images, ending(images))


def cut(network, name, *ending):
    x = network.get_layer(name).output
    for step in ending:
        x = step(x)
    return keras.Model(network.input, x)


def test_names_follow_the_networks_own_classifier(network, photo_run):
    for model in [
        keras.Sequential([keras.Input((40, 40, 3)), layers.Resizing(72, 72), network, layers.Activation("linear")]),
        cut(network, "logits", keras.ops.log_softmax),
        around(network, lambda x: layers.Average()([network(x), network(keras.ops.flip(x, 2))])),
    ]:
        assert own_interface(model, None, {}).class_names == photo_run.class_names
    assert own_interface(network, "abc", {}).class_names == ("a", "b", "c")


def test_another_classifier_of_the_same_size_gets_no_names(network, photo_run):
    backbone = kr.ResNet(weights=photo_run, include_top=False, pooling="avg", name="backbone")
    for model in [
        cut(network, "features", layers.Dense(3, "softmax")),
        cut(network, "predictions", layers.Dense(3), layers.Softmax()),
        cut(network, "predictions", lambda x: x[:, ::-1]),
        around(network, lambda x: layers.Dense(3, name="logits")(backbone(x))),
        around(network, lambda x: layers.Average()([network(x), layers.Dense(3, "softmax")(backbone(x))])),
        kr.ResNet(weights=photo_run, classes=4),
    ]:
        interface = own_interface(model, None, {})
        assert (interface.class_names, interface.preprocessing.crop_fraction) == ((), None)


@pytest.mark.parametrize(
    ("changes", "antialias", "jpeg_dct"),
    [
        ({}, False, "fast"),
        ({"jpeg_dct": "accurate"}, False, "accurate"),
        ({"antialias": True}, True, "accurate"),
        ({"crop_fraction": 0.875}, True, "accurate"),
        ({"pad": True}, True, "accurate"),
    ],
)
def test_only_keras_own_stretch_brings_tensorflows_jpeg_decoding(network, changes, antialias, jpeg_dct):
    preprocessing = own_interface(cut(network, "features", layers.Dense(2)), None, changes).preprocessing
    assert (preprocessing.antialias, preprocessing.jpeg_dct) == (antialias, jpeg_dct)
