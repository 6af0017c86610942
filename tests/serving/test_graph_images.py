import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.decoding import decode
from keras_resnet.data.views import centre_view
from keras_resnet.serving import graph_images
from tests.helpers import ROOT, picture
from tests.image_forms import bad_forms, good_forms

GOOD, BAD = good_forms(), bad_forms()
REAL = [path for path in sorted(ROOT.parent.glob("shared/data/image-formats/*/*")) if path.name != "LICENSE"]
in_graph = tf.function(graph_images.decode, [tf.TensorSpec([], tf.string)], autograph=False)


def assert_same_pixels(content):
    np.testing.assert_allclose(in_graph(content).numpy().astype(int), decode(content), atol=2)


@pytest.mark.parametrize("form", [form for form in GOOD if "tiff" not in form])
def test_the_graph_decodes_as_pillow_does(form):
    assert_same_pixels(GOOD[form][0])


@pytest.mark.parametrize("path", [path for path in REAL if path.suffix != ".tiff"], ids=lambda path: path.name)
def test_real_files_decode_as_pillow_does(path):
    assert_same_pixels(path.read_bytes())


@pytest.mark.parametrize("form", [*BAD, "tiff"])
def test_other_files_fail_and_huge_ones_before_decoding(form):
    with pytest.raises(tf.errors.InvalidArgumentError, match="unsupported image" if "huge" in form else None):
        in_graph(BAD[form] if form in BAD else GOOD[form][0])


@settings(max_examples=15)
@given(st.integers(3, 200), st.integers(3, 200))
@pytest.mark.parametrize(
    "options",
    [
        {"crop_fraction": 0.95, "interpolation": "bicubic"},
        {"crop_fraction": 0.875, "crop_rounding": "down"},
        {"channels": 1},
        {"antialias": False},
    ],
)
def test_the_graph_resizes_as_pillow_does(options, width, height):
    how, image = Preprocessing(height=24, width=24, **options), np.asarray(picture(width, height))
    gap = np.abs(graph_images.view(tf.constant(image[None]), how)[0].numpy() - centre_view(image, how))
    assert gap.mean() < 0.6
