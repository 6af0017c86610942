from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_resnet.config.preprocessing import PAD_GREY, Preprocessing
from keras_resnet.data.decoding import decode
from keras_resnet.data.views import centre_view, ten_crops, to_8_bit, whole_view
from keras_resnet.errors import UnreadableImage
from tests.helpers import picture, saved
from tests.image_forms import bad_forms, deep_forms, good_forms, tiff

CROP = Preprocessing(height=28, width=28, crop_fraction=0.875)
GOOD, BAD, DEEP = good_forms(), bad_forms(), deep_forms(0, 16)
BANDS = np.dstack([picture(seed=seed) for seed in (0, 1)]) // 2 + 30


@pytest.mark.parametrize("form", GOOD)
def test_each_form_gives_the_upright_picture(form):
    content, expected = GOOD[form]
    assert np.abs(to_8_bit(decode(content), None).astype(float) - expected).mean() < 2


@pytest.mark.parametrize("form", BAD)
def test_each_bad_file_is_refused(form):
    reason = {"empty": "empty", "text": "not a JPEG", "huge": "megapixels", "cut": "cut or damaged"}[form.split()[0]]
    with pytest.raises(UnreadableImage, match=reason):
        decode(BAD[form])


@pytest.mark.parametrize("form", DEEP)
def test_12_bit_values_in_a_16_bit_file_keep_every_level(form):
    content, expected = DEEP[form]
    np.testing.assert_array_equal(to_8_bit(decode(content), (0, 16 * 255)), expected)


@pytest.mark.parametrize(
    "content",
    [
        tiff(BANDS[..., :4], photometric="rgb", extrasamples=["unspecified"]),
        tiff(BANDS[..., :4], photometric="rgb", extrasamples=["unassalpha"]),
        tiff(BANDS[..., :4].astype(np.uint16) * 16, photometric="rgb"),
        tiff(BANDS[..., :5], photometric="rgb", planarconfig="contig"),
        tiff(BANDS[..., :3], photometric="minisblack", planarconfig="contig"),
        tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
        tiff(BANDS.transpose(2, 0, 1), photometric="minisblack"),
    ],
    ids=["unmarked", "marked as alpha", "16-bit", "five", "grey", "planes", "pages"],
)
def test_a_tiffs_extra_band_is_never_dropped(content):
    with pytest.raises(UnreadableImage, match="band"):
        decode(content)


def test_a_tiffs_real_transparency_becomes_white():
    clear = np.arange(48) < 10
    pixels = decode(tiff(np.dstack([BANDS[..., :3], np.tile(~clear * np.uint8(255), (36, 1))]), photometric="rgb"))
    np.testing.assert_array_equal(pixels, np.where(clear[:, None], 255, BANDS[..., :3]))


def test_areas_without_data_dont_make_a_band_transparency():
    infrared = BANDS[..., 3] * (np.arange(48) >= 5)
    with pytest.raises(UnreadableImage, match="band"):
        decode(tiff(np.dstack([BANDS[..., :3], infrared]), photometric="rgb"))


@pytest.mark.parametrize("alpha", [np.linspace(0, 255, 48), np.linspace(0, 200, 48), np.full(48, 128), np.zeros(48)])
def test_an_even_fade_is_transparency(alpha):
    pixels = decode(tiff(np.dstack([BANDS[..., :3], np.tile(alpha.astype(np.uint8), (36, 1))]), photometric="rgb"))
    assert (pixels[:, 0] > BANDS[:, 0, :3]).all()


def test_a_ppm_is_read_unless_it_would_lose_levels():
    np.testing.assert_array_equal(decode(saved(picture(), "PPM")), picture())
    for content in b"P6 1 1 65535 " + bytes(6), b"P5 1 1 65535 " + bytes(2):
        with pytest.raises(UnreadableImage, match="8 bits"):
            decode(content)


def test_a_heic_photo_is_read_upright():
    """The file is `picture(96, 64)`, stored on its side."""
    content = Path(__file__).with_name("turned.heic").read_bytes()
    assert np.abs(decode(content).astype(float) - picture(96, 64)).mean() < 4
    with pytest.raises(UnreadableImage):
        decode(content[:-300])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("size", "shape"), [((9248, 6936), (6936, 9248)), ((16_320, 12_240), (6120, 8160))])
def test_the_largest_phone_photos_are_read(size, shape):
    small = picture().convert("L")
    pixels = decode(saved(small.resize(size, 0), "JPEG"))
    assert pixels.shape[:2] == shape and abs(pixels[::9, ::9].mean() - np.mean(small)) < 1


@given(st.integers(5, 300), st.integers(5, 300))
@pytest.mark.parametrize("changes", [{}, {"width": 70, "crop_covers": "input"}, {"crop_fraction": None, "pad": True}])
def test_the_cached_view_crops_to_the_same_pixels_as_the_file(changes, width, height):
    image, preprocessing = np.asarray(picture(width, height)), CROP.replace(**changes)
    gap = centre_view(whole_view(image, preprocessing), preprocessing).astype(int) - centre_view(image, preprocessing)
    assert np.abs(gap).max() <= 1


def test_padding_keeps_the_whole_picture_and_its_aspect():
    image = np.asarray(picture(28, 9))
    view = centre_view(image, Preprocessing(height=28, width=28, pad=True))
    np.testing.assert_array_equal(view[9:18], image)
    assert (view[:9] == PAD_GREY).all() and (view[18:] == PAD_GREY).all()


def test_a_crop_of_the_images_own_aspect_loses_nothing():
    image = np.asarray(picture(100, 20))
    wide = Preprocessing(height=20, width=100, crop_fraction=1, crop_covers="input")
    np.testing.assert_array_equal(centre_view(image, wide), image)


def test_ten_crops_are_the_corners_the_centre_and_their_mirrors():
    image = np.asarray(picture(40, 32))
    crops = ten_crops(image, CROP)
    for crop, (top, left) in zip(crops[:5], [(0, 0), (0, 12), (4, 0), (4, 12), (2, 6)], strict=True):
        np.testing.assert_array_equal(crop, image[top : top + 28, left : left + 28])
    np.testing.assert_array_equal(crops[5:], crops[:5, :, ::-1])
