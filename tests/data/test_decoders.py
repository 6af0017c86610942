import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import keras_resnet as kr
from keras_resnet.data.decoding import decode, full_size, opened, upright_size
from keras_resnet.errors import UnreadableImage
from tests.helpers import picture, saved, write_photos


@pytest.mark.filterwarnings("error")
def test_a_turned_photo_of_108_megapixels_is_read_without_a_warning_or_a_change_to_pillow():
    exif, limit, small = Image.Exif(), Image.MAX_IMAGE_PIXELS, picture().convert("L")
    exif[ExifTags.Base.Orientation] = 6
    # A comment with a frame header in it, as a thumbnail has.
    content = saved(small.resize((12_000, 9000), 0), "JPEG", exif=exif, comment=saved(picture(), "JPEG"))
    pixels = decode(content)
    assert pixels.shape == (6000, 4500, 3) and full_size(content, pixels) == (12_000, 9000)
    assert np.abs(pixels[62::125, 62::125, 0] - np.rot90(small, -1).astype(int)).max() <= 2
    assert limit == Image.MAX_IMAGE_PIXELS
    with pytest.raises(UnreadableImage, match="cut or damaged"):
        decode(content[: len(content) // 2])


def test_a_jpegs_header_may_be_cut_or_hold_junk():
    content = saved(picture(), "JPEG")
    frame = content.index(b"\xff\xc0")
    np.testing.assert_array_equal(decode(content[:frame] + b"junk\xff\xff" + content[frame:]), decode(content))
    for end in range(3, frame + 12):
        with pytest.raises(UnreadableImage):
            decode(content[:end])
    with pytest.raises(UnreadableImage, match="past the limit of 210 megapixels"):
        decode(content[: frame + 5] + struct.pack(">HH", 20_000, 20_000) + content[frame + 9 :])


def test_without_its_extra_a_heic_photo_stops_the_run_and_is_not_left_out(tmp_path, monkeypatch):
    heic = shutil.copy(Path(__file__).with_name("turned.heic"), write_photos(tmp_path, 3) / "green")
    with opened(Path(heic)) as image:
        assert upright_size(image) == (64, 96)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(kr.UserError, match=r"turned\.heic is a HEIC photo.*`heic` extra"):
        kr.dataset(tmp_path, size=16)
    avif = saved(picture(), "AVIF")
    assert decode(avif[:8] + b"mif1" + avif[12:]).shape == (36, 48, 3)
