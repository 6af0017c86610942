"""Each kind of output is exported as the user's own numbers, or refused with the keyword that decides."""

import json
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops
from scipy.special import expit, softmax

import keras_resnet as kr
from keras_resnet.inference.frozen import freeze
from keras_resnet.serving import writers
from keras_resnet.serving.session import ServedModel
from tests.helpers import picture, python, saved

SHAPE = (6, 6, 3)
PIXELS = np.stack([picture(6, 6, seed) for seed in range(4)])
APPLIED = {"none": lambda rows: rows, "sigmoid": expit, "softmax": partial(softmax, axis=1)}
BINARY = losses.BinaryCrossentropy(from_logits=True)
SPARSE = losses.SparseCategoricalCrossentropy(from_logits=True)


def dense(units, activation=None, seed=0, **options):
    initializer = keras.initializers.RandomNormal(stddev=0.2, seed=seed)
    return layers.Dense(units, activation, kernel_initializer=initializer, **options)


def functional(*ending):
    x = images = keras.Input(SHAPE)
    for step in layers.Rescaling(1 / 255), layers.Flatten(), *ending:
        x = step(x)
    return keras.Model(images, x)


def sequential(*steps):
    return keras.Sequential([keras.Input(SHAPE), *steps])


def compiled(model, loss):
    if loss is not None:
        model.compile("sgd", loss)
    return model


def members(units, activation, merge):
    return lambda x: merge([dense(units, activation, seed)(x) for seed in range(3)])


class Subclassed(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    @tf.function(autograph=False)
    def call(self, images):
        return self.inner(images)


def own_answers(model, applied):
    rows = APPLIED[applied](np.asarray(keras.tree.flatten(model(PIXELS.astype("float32")))[0], float).reshape(4, -1))
    return rows if rows.shape[1] > 1 else np.hstack([1 - rows, rows])


def exported_answers(model, activation=None):
    """`load` and `export` share the model that gives probabilities, and an export holds it frozen."""
    loaded = kr.load(model, preprocessing={"height": 6, "width": 6}, activation=activation)
    return freeze(loaded.model, SHAPE).network()(list(PIXELS))["output"]


PROBABILITIES = {
    "sigmoid, linear": lambda: functional(dense(1, "sigmoid"), layers.Activation("linear", dtype="float32")),
    "a chain": lambda: functional(
        dense(1, "sigmoid"), layers.Dropout(0.5), layers.Identity(), layers.Reshape((1, 1)), layers.Flatten()
    ),
    "casts": lambda: functional(dense(3, "sigmoid"), partial(ops.cast, dtype="float64")),
    "squeezed": lambda: functional(dense(1), ops.sigmoid, partial(ops.squeeze, axis=1)),
    "ops.softmax": lambda: functional(dense(3), ops.softmax, layers.Reshape((1, 1, 3))),
    "lambda": lambda: functional(dense(3), layers.Lambda(tf.sigmoid)),
    "softmax by hand": lambda: functional(dense(3), ops.exp, lambda x: x / ops.sum(x, 1, keepdims=True)),
    "hard sigmoid": lambda: functional(dense(1, "hard_sigmoid")),
    "clipped complement": lambda: functional(dense(1, "sigmoid"), lambda x: ops.clip(1 - x, 1e-7, 1 - 1e-7)),
    "nested": lambda: sequential(sequential(functional(dense(3, "sigmoid"))), layers.Activation("linear")),
    "subclassed": lambda: Subclassed(functional(dense(1, "sigmoid"))),
    "in a dict": lambda: functional(dense(1, "sigmoid"), lambda x: {"cat": x}),
    "averaged sigmoids": lambda: functional(members(1, "sigmoid", layers.Average())),
    "weighted sigmoids": lambda: functional(members(3, "sigmoid", lambda p: 0.2 * p[0] + 0.1 * p[1] + 0.7 * p[2])),
    "stacked softmaxes": lambda: functional(members(3, "softmax", lambda p: ops.mean(ops.stack(p), 0))),
    "joined sigmoids": lambda: functional(members(1, "sigmoid", layers.Concatenate())),
    "pooled sigmoids": lambda: sequential(layers.Rescaling(0.01), dense(1, "sigmoid"), layers.GlobalMaxPooling2D()),
    "against its loss": lambda: compiled(functional(dense(3, "sigmoid"), layers.Identity()), SPARSE),
    "by its loss alone": lambda: compiled(functional(dense(1), lambda x: 1 / (1 + ops.exp(-x))), "binary_crossentropy"),
}


@pytest.mark.parametrize("kind", PROBABILITIES)
def test_probabilities_are_left_as_they_are(kind):
    model = PROBABILITIES[kind]()
    np.testing.assert_allclose(exported_answers(model), own_answers(model, "none"), atol=1e-5)


@pytest.mark.parametrize(
    ("units", "ending", "loss", "applied"),
    [
        (3, "linear", BINARY, "sigmoid"),
        (2, "linear", [BINARY], "sigmoid"),
        (3, "linear", {"out": losses.BinaryFocalCrossentropy(from_logits=True)}, "sigmoid"),
        (3, "linear", partial(losses.binary_crossentropy, from_logits=True), "sigmoid"),
        (3, "linear", SPARSE, "softmax"),
        (3, "linear", losses.CategoricalFocalCrossentropy(from_logits=True), "softmax"),
        (3, "silu", losses.CategoricalCrossentropy(from_logits=True), "softmax"),
        (3, "log_softmax", None, "softmax"),
        (3, "log_softmax", lambda target, output: -ops.sum(target * output, -1), "softmax"),
        (1, "linear", None, "sigmoid"),
        (2, "linear", None, "softmax"),
    ],
)
def test_logits_get_the_activation_that_they_were_trained_for(units, ending, loss, applied):
    model = compiled(functional(dense(units, ending, name="out")), loss)
    np.testing.assert_allclose(exported_answers(model), own_answers(model, applied), atol=1e-5)


def test_the_loss_is_found_inside_a_wrapper_and_after_loading(tmp_path):
    compiled(functional(dense(3, "sigmoid"), dense(3)), BINARY).save(tmp_path / "model.keras")
    model = sequential(layers.Rescaling(0.5), keras.saving.load_model(tmp_path / "model.keras"))
    np.testing.assert_allclose(exported_answers(model), own_answers(model, "sigmoid"), atol=1e-5)


def test_our_own_classifiers_logits_get_a_softmax_unless_the_loss_says_otherwise():
    model = kr.ResNet([1], family="cifar", input_shape=SHAPE, classifier_activation=None)
    np.testing.assert_allclose(exported_answers(model), own_answers(model, "softmax"), atol=1e-4)
    np.testing.assert_allclose(exported_answers(compiled(model, BINARY)), own_answers(model, "sigmoid"), atol=1e-4)


@pytest.mark.parametrize(
    ("units", "ending", "loss", "activation"),
    [
        (3, "linear", None, "sigmoid"),
        (3, "linear", "sparse_categorical_crossentropy", "softmax"),
        (1, "linear", losses.binary_crossentropy, "none"),
        (1, "linear", "mse", "none"),
        (1, "tanh", None, "sigmoid"),
        (3, "linear", lambda target, output: losses.binary_crossentropy(target, output, True), "sigmoid"),
    ],
)
def test_an_unclear_output_is_asked_about(units, ending, loss, activation):
    model = compiled(functional(dense(units, ending)), loss)
    with pytest.raises(kr.UserError, match="activation='softmax'"):
        exported_answers(model)
    np.testing.assert_allclose(exported_answers(model, activation), own_answers(model, activation), atol=1e-5)


@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize(
    ("ending", "activation", "message"),
    [
        (lambda x: dense(1, "sigmoid")(x), "sigmoid", "needs no activation"),
        (lambda x: dense(1, "softmax")(x), None, "always 1"),
        (lambda x: dense(1)(x), "softmax", "always 1"),
        (lambda x: dense(3)(x), "relu", "one of softmax, sigmoid, none"),
        (lambda x: [dense(3)(x), dense(2)(x)], None, "one output"),
        (lambda x: layers.Reshape((2, 54))(x), None, "not one score per class"),
    ],
)
def test_what_could_only_be_wrong_is_refused(ending, activation, message, tmp_path):
    with pytest.raises(kr.UserError, match=message):
        kr.export(functional(ending), tmp_path, activation=activation)


def test_a_server_ranks_independent_labels_by_their_own_scores(tmp_path):
    model, names = compiled(functional(dense(7)), BINARY), list("abcdefg")
    served = ServedModel(kr.export(model, tmp_path, class_names=names))
    prediction = served(image_bytes=[saved(picture(6, 6, seed), "PNG") for seed in range(4)])
    expected = own_answers(model, "sigmoid")
    np.testing.assert_allclose(prediction["probabilities"], expected, atol=1e-5)
    np.testing.assert_allclose(prediction["scores"], -np.sort(-expected)[:, :5], atol=1e-5)
    np.testing.assert_array_equal(prediction["labels"].astype(str), np.take(names, np.argsort(-expected)[:, :5]))


@pytest.mark.parametrize("kind", ["onnx", "litert"])
def test_other_formats_give_the_models_numbers_or_are_not_published(kind, tmp_path, monkeypatch):
    model = PROBABILITIES["sigmoid, linear"]()
    found = kr.load(kr.export(model, tmp_path, format=kind)).predict(PIXELS)
    np.testing.assert_allclose(found, own_answers(model, "none"), atol=1e-5)

    monkeypatch.setattr(writers, "freeze", lambda own, shape: freeze(lambda x, training: own(x)[:, ::-1], shape))
    with pytest.raises(kr.UserError, match="differs from the trained model"):
        kr.export(model, tmp_path, format=kind)


def test_the_loss_reaches_an_export_from_jax(tmp_path):
    np.save(tmp_path / "pixels.npy", PIXELS)
    code = """
import contextlib, sys, keras, numpy as np, keras_resnet as kr
steps = keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(2)
model = keras.Sequential([keras.Input((6, 6, 3)), *steps])
model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
with contextlib.redirect_stderr(sys.stdout):
    kr.export(model, sys.argv[1], format="onnx")
print(model(np.load(sys.argv[1] + "/pixels.npy")).tolist())
"""
    *notes, logits = python(code, tmp_path, KERAS_BACKEND="jax").splitlines()
    assert any("applies a sigmoid" in line for line in notes)
    np.testing.assert_allclose(kr.load(tmp_path).predict(PIXELS), expit(json.loads(logits)), atol=1e-5)
