import unicodedata

import pytest

from keras_resnet import UserError
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data import cache
from keras_resnet.data.sources import open_data
from tests.helpers import COLOURS, picture, saved, write_photos
from tests.image_forms import bad_forms

HOW = Preprocessing(height=28, width=28, crop_fraction=0.875)
BAD = bad_forms()


def test_clutter_changes_nothing_and_bad_files_are_named(tmp_path):
    clean, messy = write_photos(tmp_path / "clean", 3), write_photos(tmp_path / "messy", 3)
    for name in "green/._0.jpg", "green/Thumbs.db", "__MACOSX/green/0.jpg", ".git/a/0.jpg", "green/.old/0.jpg":
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        (messy / name).write_bytes(saved(picture(), "JPEG"))
    (messy / "green/1.jpg").rename(messy / "green/1.PNG")
    (messy / "blå").rename(messy / unicodedata.normalize("NFD", "blå"))
    for form, content in BAD.items():
        (messy / "green" / f"{form}.jpg").write_bytes(content)
    found, expected = (cache.decode_once(open_data(folder), HOW, tmp_path / "cache") for folder in (messy, clean))
    assert found.record().fingerprint == expected.record().fingerprint
    assert set(found.left_out) == {f"green/{form}.jpg" for form in BAD}


def test_a_class_may_be_called_train(tmp_path):
    write_photos(tmp_path, 2)
    (tmp_path / "green").rename(tmp_path / "train")
    assert "train" in open_data(tmp_path).class_names


def test_photos_past_the_cache_budget_are_decoded_again(tmp_path, monkeypatch):
    data = open_data(write_photos(tmp_path / "photos", 3))
    whole = cache.decode_once(data, HOW, tmp_path / "a").splits["train"]
    monkeypatch.setattr(cache, "cache_budget", lambda folder: 10_000)
    part = cache.decode_once(data, HOW, tmp_path / "b").splits["train"]
    assert 0 < len(part.store.cache) < len(whole.store.cache) == 9
    assert all((part.image(index) == whole.image(index)).all() for index in range(9))


ROWS = [(f"pics/{name}/{number}.jpg", name) for name in COLOURS for number in range(2)]


@pytest.mark.parametrize(
    ("start", "line"),
    [
        ("\ufeffPath;LABEL\r\n\r\n", lambda path, label: f"{path};{label}\r\n;\r\n"),
        ("My photos, 2026\n\nClass\tFile Name\tnotes\n", lambda path, label: f"{label} \t{path}\tok\n"),
        ("path, label\n", lambda path, label: f'{path.replace("/", chr(92)).upper()}, "{label}"\n'),
        ("image,category\n", lambda path, label: f"C:\\Users\\me\\{path.replace('/', chr(92))},{label}\n"),
        ("path,label\n,(name)\n", lambda path, label: f"{path},{label}\n"),
        ("", lambda path, label: f"{path},{label}\n"),
    ],
)
def test_a_csv_as_people_save_it(tmp_path, start, line):
    clean = open_data(write_photos(tmp_path / "pics", 2))
    (tmp_path / "list.CSV").write_text(start + "".join(line(*row) for row in ROWS[::-1]), encoding="utf-8")
    data = open_data(tmp_path / "list.CSV")
    assert data.record().fingerprint == clean.record().fingerprint
    assert data.left_out == ({"line 2 of list.CSV": "no path"} if "(name)" in start else {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,3\n", "No column"),
        ("path,label\npics/green/0.jpg,green\npics/green/0.jpg,red\n", "Line 3"),
        ("path,label\npics/green/0.jpg,green, light\n", "more cells"),
        ("path,label,split\npics/green/0.jpg,green,spare\n", "'spare'"),
        ("path,label\ngone.jpg,green\n", "no such file.*gone.jpg"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, text, message):
    write_photos(tmp_path / "pics", 1)
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        open_data(tmp_path / "list.csv")


def test_stray_spellings_of_a_label_join_the_commonest(tmp_path):
    write_photos(tmp_path / "pics", 4)
    labels = ["Green", "green", "green.", "green"]
    rows = [f"pics/green/{n}.jpg,{label}" for n, label in enumerate(labels)] + ["pics/blå/0.jpg,a", "pics/blå/1.jpg,A"]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    assert open_data(tmp_path / "list.csv").class_names == ("A", "a", "green")
