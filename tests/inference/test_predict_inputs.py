import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

import keras_resnet as kr
from keras_resnet.data.decoding import decode, from_pillow


@pytest.fixture(scope="module")
def classifier(photo_run):
    return kr.load(photo_run)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("RGBA", "png"), ("RGB", "tiff")]
)
def test_a_pil_image_has_the_pixels_of_its_file(mode, suffix, tmp_path):
    path, exif = tmp_path / f"turned.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
    Image.fromarray(pixels).convert(mode).save(path, exif=exif)
    with Image.open(path) as image:
        for _ in range(2):
            np.testing.assert_array_equal(from_pillow(image), decode(path))
    assert decode(path).shape == (30, 20, 3)


def test_predict_takes_a_folder_or_a_pil_image_and_gives_labels(classifier, photos, tmp_path):
    folder = shutil.copytree(photos / "test/green", tmp_path / "new")
    files = sorted(folder.iterdir())
    (folder / "notes.txt").write_text("not a photo")
    expected = classifier.predict(files)
    np.testing.assert_array_equal(classifier.predict(folder), expected)
    answers = classifier.predict(str(folder), labels=True, top=2)
    assert [(row["file"], row["labels"][0]) for row in answers] == [(str(file), "green") for file in files]
    np.testing.assert_allclose([row["scores"] for row in answers], -np.sort(-expected)[:, :2])
    assert answers == [each.line for each in classifier.results(files, 2)] and "unfamiliar" in answers[0]
    with Image.open(files[0]) as image:
        np.testing.assert_allclose(classifier.predict([image] * 4), expected[[0] * 4], atol=1e-5)
        (answer,) = classifier.predict(image, labels=True)
    assert answer["file"] is None and answer["labels"][0] == "green"


def test_a_folder_without_images_is_refused(classifier, tmp_path):
    with pytest.raises(kr.UserError, match="no images in"):
        classifier.predict(tmp_path)
