"""Divided pixels and a frozen random network stop the user's own `fit` and the export. This file also runs on JAX."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_resnet as kr
from tests.helpers import finish, start

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3)).astype("float32")
LABELS = np.arange(8) % 2
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs the TensorFlow backend")


def backbone(**options):
    return kr.ResNet([1], family="cifar", width=0.25, include_top=False, pooling="avg", **options)


def classifier(network, *before, kind=keras.Model, **options):
    """As in Keras's guide to transfer learning, which calls the backbone with training=False."""
    x = images = keras.Input((8, 8, 3))
    for layer in before:
        x = layer(x)
    model = kind(images, layers.Dense(2, "softmax")(network(x, training=False)))
    model.compile("sgd", "sparse_categorical_crossentropy", **options)
    return model


def fit(model, pixels, **options):
    return model.fit(pixels, LABELS, batch_size=2, shuffle=False, verbose=0, **options).history


@pytest.mark.parametrize("mode", [{"jit_compile": True}, {"jit_compile": False}, {"run_eagerly": True}], ids=str)
def test_divided_pixels_stop_fit_and_dark_ones_do_not(mode, tmp_path):
    model = classifier(backbone(), **mode)
    dark_at_first = np.concatenate([PIXELS[:6] / 255, PIXELS[6:] // 100])
    for dark in PIXELS * 0, PIXELS // 128, dark_at_first:
        assert list(fit(model, dark)) == ["loss"]
    with pytest.raises(kr.UserError, match="divided by 255"):
        fit(model, PIXELS / 255)
    model.save(tmp_path / "model.keras")
    for each in model, tmp_path / "model.keras":
        with pytest.raises(kr.UserError, match="divided by 255"):
            kr.export(each, tmp_path / "out")
    fit(model, PIXELS)
    np.testing.assert_allclose(kr.load(model).predict(PIXELS), model(PIXELS), atol=1e-5)


def test_a_rescaling_layer_stops_fit_and_the_export(tmp_path):
    network = backbone(weights=None)
    network.trainable = False
    for scale, message in (255, "multiplies"), (1 / 255, "Rescaling"):
        model = classifier(network, layers.Rescaling(scale))
        with pytest.raises(kr.UserError, match=message):
            kr.export(model, tmp_path)
    with pytest.raises(kr.UserError, match="Rescaling"):
        fit(model, PIXELS, validation_data=(PIXELS, LABELS))


def test_a_frozen_random_network_stops_until_it_has_weights(tmp_path):
    network = backbone()
    network.trainable = False
    classifier(network).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    for attempt in lambda: fit(model, PIXELS), lambda: kr.export(model, tmp_path / "out"):
        with pytest.raises(kr.UserError, match='weights="imagenet"'):
            attempt()
    classifier(backbone()).save_weights(tmp_path / "other.weights.h5")
    model = classifier(network)
    model.load_weights(tmp_path / "other.weights.h5")
    assert np.isfinite(fit(model, PIXELS)["loss"]).all()


def test_a_custom_loop_cannot_reach_the_export(tmp_path):
    model = classifier(backbone())
    with pytest.raises(kr.UserError, match="divided by 255"):
        model.train_on_batch(PIXELS / 255, LABELS)
        kr.export(model, tmp_path)


@on_tensorflow
def test_a_custom_step_over_all_metrics_logs_only_its_own():
    import tensorflow as tf

    class Custom(keras.Model):
        def train_step(self, data):
            with tf.GradientTape():
                loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            for metric in self.metrics:
                metric.update_state(loss)
            return {metric.name: metric.result() for metric in self.metrics}

    model = classifier(backbone(), kind=Custom, steps_per_execution=2)
    assert list(fit(model, PIXELS)) == ["loss"]
    with pytest.raises(kr.UserError, match="divided by 255"):
        fit(model, PIXELS / 255)
    graph = tf.function(model).get_concrete_function(PIXELS).graph
    assert not {"AssignVariableOp", "Max"} & {op.type for op in graph.get_operations()}


@on_tensorflow
def test_the_same_on_jax():
    arguments = "-q", "-p", "no:cacheprovider", "--assert=plain", __file__, "-k", "not eagerly and not False"
    assert "4 passed" in finish(start(*arguments, module="pytest", KERAS_BACKEND="jax"))[0]
