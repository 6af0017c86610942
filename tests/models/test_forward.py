"""Each block and shortcut against the paper's equations in NumPy."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import keras_resnet as kr
from keras_resnet.models.pretrained.weights import tensors_of
from tests.helpers import randomise


def windows(x, size, stride, fill=0.0):
    pad = size // 2
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def reference(pixels, tensors, block, shortcut, version):
    def conv(x, name, stride=1):
        (kernel,) = tensors[name]
        return np.einsum("nhwcij,ijco->nhwo", windows(x, len(kernel), stride), kernel)

    def norm(x, name):
        gamma, beta, mean, variance = tensors[name]
        return gamma * (x - mean) / np.sqrt(variance + 1e-5) + beta

    x = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = windows(norm(conv(x, "stem_conv", 2), "stem_bn").clip(0), 3, 2, -np.inf).max((-2, -1))
    layers = 3 if block == "bottleneck" else 2
    strided = 2 if block == "bottleneck" and version != "v1" else 1
    for name, stride in ("stage1_block1", 1), ("stage2_block1", 2), ("stage2_block2", 1):
        y = active = norm(x, f"{name}_bn0").clip(0) if version == "v2" and name != "stage1_block1" else x
        for n in range(1, layers + 1):
            y = conv(y, f"{name}_conv{n}", stride if n == strided else 1)
            if n < layers:
                y = norm(y, f"{name}_bn{n}").clip(0)
            elif version != "v2":
                y = norm(y, f"{name}_bn{n}")
        if shortcut == "none":
            x = 0
        elif shortcut == "A":
            x = np.pad(x[:, ::stride, ::stride], [(0, 0)] * 3 + [(0, y.shape[-1] - x.shape[-1])])
        elif shortcut == "C" or x.shape != y.shape:
            if shortcut == "D" and stride == 2:
                active, stride = np.nanmean(windows(active, 3, 2, np.nan)[..., 1:, 1:], (-2, -1)), 1
            x = conv(active, f"{name}_shortcut_conv", stride)
            x = x if version == "v2" else norm(x, f"{name}_shortcut_bn")
        x = x + y if version == "v2" else (x + y).clip(0)
    x = norm(x, "final_bn").clip(0) if version == "v2" else x
    return x.mean((1, 2)) @ tensors["logits"][0] + tensors["logits"][1]


@pytest.mark.parametrize(
    ("block", "shortcut", "version"),
    # v1.5 only moves a bottleneck's stride.
    [
        *itertools.product(["basic", "bottleneck"], ["A", "B", "C", "D", "none"], ["v1", "v2"]),
        ("basic", "B", "v1.5"),
        ("bottleneck", "B", "v1.5"),
    ],
)
def test_the_forward_pass(block, shortcut, version):
    options = {"block": block, "shortcut": shortcut, "version": version, "stem": "7x7", "width": 1 / 16}
    model = randomise(kr.ResNet([1, 2], input_shape=(19, 24, 3), classes=4, classifier_activation=None, **options))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 19, 24, 3), np.uint8)
    expected = reference(pixels, tensors_of(model), block, shortcut, version)
    np.testing.assert_allclose(model(pixels), expected, rtol=1e-4, atol=1e-4)
