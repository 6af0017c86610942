import gc
import zipfile

import pytest

from keras_resnet import UserError
from keras_resnet.data import sources
from keras_resnet.data.sources import open_data
from tests.data.published import PHOTOS, expected, read


def test_a_zip_with_backslashes_and_unmarked_utf8(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "pets.zip", "w") as archive:
        for name, number, content in PHOTOS:
            archive.writestr(f"pets\\{name}\\{number}.jpg", content)
    path.write_bytes(path.read_bytes().replace(b"\\cat\\", "\\猫\\".encode()))
    assert open_data(path).class_names == ("dog", "sea lion", "猫")


def test_a_zip_stays_inside_its_own_folder_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for name, number, content in PHOTOS:
            archive.writestr(f"{'../../' * (number == 0)}train/{name}.{number}.jpg", content)
    data = open_data(tmp_path / "pets.zip")
    assert {path.parents[3] for path in tmp_path.parent.rglob("train/sea lion.0.jpg") if "pets.zip" in str(path)} == {
        tmp_path
    }
    assert (read(tmp_path / "pets.zip"), data.source) == (expected("train"), str(tmp_path / "pets.zip"))
    del data
    gc.collect()
    assert list(tmp_path.iterdir()) == [tmp_path / "pets.zip"]


def test_a_zip_past_the_limit_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "HARMLESS_BYTES", 1000)
    monkeypatch.setattr(zipfile.ZipFile, "extract", None)
    with zipfile.ZipFile(tmp_path / "zeros.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/0.bmp", bytes(10**7))
    with pytest.raises(UserError, match="100 times"):
        open_data(tmp_path / "zeros.zip")
