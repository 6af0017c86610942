import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.decoding import decode
from keras_resnet.data.views import centre_view, to_8_bit
from keras_resnet.serving import graph_images
from tests.helpers import ROOT, picture, saved
from tests.image_forms import PNG_KINDS, bad_forms, deep_forms, good_forms, png

GOOD, BAD = good_forms(), bad_forms()
REAL = [path for path in sorted(ROOT.parent.glob("shared/data/image-formats/*/*")) if path.name != "LICENSE"]


def decoder(**options):
    preprocessing = Preprocessing(height=8, width=8, **options)
    return tf.function(
        lambda file: graph_images.decode(file, preprocessing), [tf.TensorSpec([], tf.string)], autograph=False
    )


in_graph = decoder()


def assert_same_pixels(content):
    np.testing.assert_allclose(in_graph(content).numpy().astype(int), to_8_bit(decode(content), None), atol=2)


@pytest.mark.parametrize("form", [form for form in GOOD if "tiff" not in form])
def test_the_graph_decodes_as_pillow_does(form):
    assert_same_pixels(GOOD[form][0])


@pytest.mark.parametrize("path", [path for path in REAL if path.suffix != ".tiff"], ids=lambda path: path.name)
def test_real_files_decode_as_pillow_does(path):
    assert_same_pixels(path.read_bytes())


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(("colour_type", "depth"), PNG_KINDS)
def test_every_kind_of_png_decodes_as_pillow_does(colour_type, depth, interlaced):
    assert_same_pixels(png(colour_type, depth, interlaced))


@pytest.mark.parametrize("form", [*BAD, "tiff"])
def test_other_files_fail_and_huge_ones_before_decoding(form):
    with pytest.raises(tf.errors.InvalidArgumentError, match="unsupported image" if "huge" in form else None):
        in_graph(BAD[form] if form in BAD else GOOD[form][0])


def test_16_bit_files_get_the_models_range_and_8_bit_files_do_not():
    ranged = decoder(pixel_range=(51_000, 52_020))
    for form, (content, expected) in deep_forms(51_000, 4).items():
        if "png" in form:
            np.testing.assert_array_equal(ranged(content), expected, form)
    np.testing.assert_array_equal(ranged(GOOD["png"][0]), GOOD["png"][1])


def test_a_jpeg_past_the_limit_is_halved_as_pillow_halves_it():
    content = saved(picture(8, 8).convert("L").resize((12_001, 9000), 0), "JPEG")
    assert decode(content).shape == (4500, 6001, 3)
    np.testing.assert_array_equal(in_graph(content).numpy()[::7, ::7], decode(content)[::7, ::7])


@settings(max_examples=15)
@given(st.integers(3, 200), st.integers(3, 200))
@pytest.mark.parametrize(
    "options",
    [
        {"crop_fraction": 0.95, "interpolation": "bicubic"},
        {"crop_fraction": 0.875, "crop_rounding": "down"},
        {"crop_fraction": 0.9, "crop_covers": "input", "width": 60},
        {"pad": True, "width": 31},
        {"channels": 1},
        {"antialias": False},
    ],
)
def test_the_graph_resizes_as_pillow_does(options, width, height):
    preprocessing, image = Preprocessing(**{"height": 24, "width": 24} | options), np.asarray(picture(width, height))
    gap = np.abs(
        graph_images.view(tf.constant(image[None]), preprocessing)[0].numpy() - centre_view(image, preprocessing)
    )
    assert gap.mean() < 0.6
