import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_resnet as kr
from keras_resnet.models import layers
from keras_resnet.models.layers import FusedBatchNormalization
from keras_resnet.runtime import hardware
from keras_resnet.runtime.hardware import find_gpus
from tests.helpers import python, randomise


@pytest.mark.parametrize(("training", "trainable"), [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize("shape", [(4, 5, 3, 6), (2, 1, 1, 6)])
def test_it_equals_the_stock_layer(shape, training, trainable):
    x, pull = (tf.constant(np.random.default_rng(n).normal(1, 2, shape), tf.float32) for n in (0, 1))
    results = []
    for kind in FusedBatchNormalization, keras.layers.BatchNormalization:
        layer = kind(momentum=0.9, epsilon=1e-5)
        layer.build(shape)
        randomise(layer).trainable = trainable

        @tf.function(autograph=False)
        def step(layer=layer):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, training=training)
                loss = tf.reduce_sum(y * pull)
            return [y, *tape.gradient(loss, [x, *layer.trainable_weights])]

        results.append([*step(), *layer.get_weights()])
    for ours, stock in zip(*results, strict=True):
        np.testing.assert_allclose(ours, stock, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("trainable", [True, False])
def test_in_bfloat16_it_equals_the_stock_layer_within_rounding(trainable, monkeypatch):
    monkeypatch.setattr(layers, "bfloat16_is_native", lambda: True)
    x, pull = (tf.constant(np.random.default_rng(n).normal(1, 2, (4, 5, 3, 6)), tf.bfloat16) for n in (0, 1))
    results = []
    for kind in FusedBatchNormalization, keras.layers.BatchNormalization:
        layer = kind(momentum=0.9, dtype="mixed_bfloat16")
        layer.build(x.shape)
        randomise(layer).trainable = trainable

        @tf.function(autograph=False)
        def step(layer=layer):
            y = layer(x, training=True)
            return [tf.cast(each, tf.float32) for each in (y, *tf.gradients(y, [x], pull))]

        results.append([*step(), *layer.get_weights()])
    for ours, stock in zip(*results, strict=True):
        np.testing.assert_allclose(ours, stock, rtol=0.02, atol=0.02)


def test_a_users_own_training_step_gets_the_fused_op():
    model = kr.ResNet(8)
    graph = tf.function(lambda x: model(x, training=True)).get_concrete_function(tf.zeros((2, 32, 32, 3))).graph
    assert sum(op.type == "FusedBatchNormV3" for op in graph.get_operations()) == 7


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("options", [{"strides": 2}, {"dilation_rate": 2, "padding": "same"}, {"groups": 2}])
def test_our_convolution_equals_the_stock_layer(batch, options, monkeypatch):
    monkeypatch.setattr(layers, "single_images_are_slow", lambda: True)
    x, results = tf.random.stateless_normal((batch, 7, 6, 4), (0, 0)), []
    for kind in layers.DirectConv2D, keras.layers.Conv2D:
        layer = kind(6, 3, kernel_initializer=keras.initializers.HeNormal(seed=1), **options)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x) ** 2
        results.append([y, *tape.gradient(y, [x, layer.kernel])])
    for ours, stock in zip(*results, strict=True):
        np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-4)


ONE_IMAGE_WITH_AVX2 = """
import keras_resnet as kr, numpy as np
from keras_resnet.runtime import hardware
hardware.instruction_sets = lambda: {"avx2"}
model = kr.ResNet([1], include_top=False)
images = np.random.default_rng(0).uniform(0, 255, (2, 48, 48, 3))
np.testing.assert_allclose(model.predict_on_batch(images[:1]), model.predict_on_batch(images)[:1], atol=1e-4)
"""


@pytest.mark.skipif(
    "avx2" not in hardware.instruction_sets() or bool(find_gpus()), reason="needs a CPU with AVX2, and no GPU"
)
def test_with_avx2_alone_our_layers_never_send_one_image_to_the_reference_kernel():
    log = python(ONE_IMAGE_WITH_AVX2, ONEDNN_MAX_CPU_ISA="AVX2", ONEDNN_VERBOSE="1", TF_ENABLE_ONEDNN_OPTS="1")
    kernels = [line.partition(",convolution,")[2].split(",")[0] for line in log.splitlines() if ",convolution," in line]
    assert len(kernels) == 2 * 3 and not any(kernel.startswith("ref") for kernel in kernels)
