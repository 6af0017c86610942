"""Whole runs on the data and folders that people really have."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.config.search import SearchSettings
from keras_resnet.data import cache
from keras_resnet.data.sources import open_data
from keras_resnet.search.space import make_space
from keras_resnet.serving.session import ServedModel
from keras_resnet.training.history import read_history
from tests.helpers import TINY, picture, stripes, weights_of, write_photos

SCRATCH = {**TINY, "weights": "none", "family": "cifar", "size": 16, "batch_size": 8, "shortcut": "A"}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: [(folder / name).read_text() for name in names] == ["mine"] * len(names)


def test_the_users_files_in_a_run_folder_stay(tmp_path):
    hidden = put(tmp_path, ".cache/pip/wheel", ".partial-0123abcd-run.json")
    kr.train(stripes(), tmp_path, epochs=1, **TINY)
    later = put(tmp_path, "logs/notes.txt", "checkpoints/best.safetensors")
    (tmp_path / "model.keras").unlink()
    assert kr.train(stripes(), tmp_path, epochs=1, **TINY).load_model().output_shape == (None, 2)
    assert hidden() and later()


@pytest.mark.parametrize("name", ["notes.txt", ".lock", ".keras-resnet-cache/notes.txt", "run.json"])
def test_a_refused_folder_keeps_everything(tmp_path, name):
    kept = put(tmp_path, name, ".cache/data", ".partial-download")
    with pytest.raises(kr.UserError):
        kr.train(stripes(), tmp_path, epochs=1, **TINY)
    assert kept()


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    root = tmp_path_factory.mktemp("parent")
    return kr.train(write_photos(root / "photos", 12), root / "run", epochs=2, **SCRATCH)


def test_a_refusal_to_resume_names_the_setting_or_the_files(parent, tmp_path):
    photos, run = (shutil.copytree(parent.folder.with_name(name), tmp_path / name) for name in ("photos", "run"))
    for change, message in [
        ({"epochs": 3}, "settings: epochs was 2 and is now 3. Give"),
        ({"batch_size": 4}, "settings: batch_size was 8 and is now 4. Give"),
        ({"resize": "pad"}, "settings: resize was .* and is now pad. Give"),
        ({"val_fraction": 0.3}, "settings: val_fraction was not set and is now 0.3. Give"),
    ]:
        with pytest.raises(kr.UserError, match=message):
            kr.train(photos, run, **SCRATCH | {"epochs": 2} | change)
    (photos / "green/0.jpg").rename(photos / "green/new.jpg")
    picture().save(photos / "green/1.jpg")
    with pytest.raises(kr.UserError, match=r"added: green/new\.jpg; missing: green/0\.jpg; changed.*: green/1\.jpg"):
        kr.train(photos, run, epochs=2, **SCRATCH)


def test_no_ancestors_training_photo_is_validated_on_or_scored_unsaid(parent, tmp_path, capsys):
    """The photos come back renamed and re-saved, and the middle run sees none of them."""
    middle = kr.train(write_photos(tmp_path / "other", 4, seed=5), tmp_path / "middle", weights=parent, epochs=1)
    photos = write_photos(tmp_path / "photos", 3, seed=6)
    for path in parent.folder.with_name("photos").glob("*/*.jpg"):
        Image.open(path).save(photos / path.parent.name / f"old{path.name}", quality=60)
    child = kr.train(photos, tmp_path / "child", weights=middle, epochs=1, seed=3)
    trained = {name.replace("/", "/old") for name in parent.split["train"]}
    assert len(child.split["val"]) == 6 and not trained & set(child.split["val"])

    assert kr.evaluate(middle, photos)["fitted_left_out"] == len(trained) == 30
    capsys.readouterr()
    assert main(["evaluate", str(parent.folder), str(child.folder), "--data", str(photos), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["count"], result["fitted_left_out"], result["models"], result["ensemble"]) == (6, 39, 2, True)


def test_a_search_starts_from_a_run_with_its_own_shortcut(parent):
    space = make_space(SearchSettings.of({"weights": parent}), open_data(stripes(seed=1)))
    assert [space.job(point).plan.architecture for point in space.points] == [parent.record.model.architecture]


@pytest.mark.parametrize("settings", [{}, {"resize": "pad", "size": "12x40"}])
def test_a_class_that_shows_only_at_one_end_is_learnt(tmp_path, settings):
    rng = np.random.default_rng(0)
    for name, colour in ("red", (255, 0, 0)), ("blue", (0, 0, 255)):
        (tmp_path / "wide" / name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(90, 160, (40, 200, 3), np.uint8)
            pixels[:, :30] = colour
            Image.fromarray(pixels).save(tmp_path / "wide" / name / f"{number}.png")
    run = kr.train(tmp_path / "wide", tmp_path / "run", epochs=8, **SCRATCH | settings)
    assert (run.record.preprocessing.resize, run.metrics["val_top1"]) == (settings.get("resize", "stretch"), 1)


def test_thermal_images_keep_their_levels_and_padding_in_the_run_and_its_export(tmp_path):
    images, labels = stripes(60)
    files = [tmp_path / "thermal" / str(label) / f"{number}.png" for number, label in enumerate(labels)]
    for image, file in zip(images, files, strict=True):
        # All the values share their high byte, and one pixel is dead.
        values = 51_200 + image[..., 0].astype(np.uint16)
        values[0, 0] = 0 if file.stem == "7" else values[0, 0]
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(file)
    run = kr.train(tmp_path / "thermal", tmp_path / "run", epochs=8, **SCRATCH | {"size": "8x12", "resize": "pad"})
    low, high = run.record.preprocessing.pixel_range
    assert 51_100 < low <= 51_200 and high == 51_449
    served = ServedModel(kr.export(run, tmp_path / "served"))(image_bytes=[file.read_bytes() for file in files])
    np.testing.assert_allclose(served["probabilities"], kr.load(run).predict(files), atol=0.02)
    assert [row[0].decode() for row in served["labels"]] == list(map(str, labels))


def test_free_disk_changes_nothing_in_fine_tuning(digits_run, photos, tmp_path, monkeypatch):
    settings = {"weights": digits_run, "epochs": 1, "precision": "float32"}
    roomy = kr.train(photos, tmp_path / "roomy", **settings)
    monkeypatch.setattr(cache, "cache_budget", lambda folder: 2000)
    cramped = kr.train(photos, tmp_path / "cramped", **settings)
    assert len(read_history(roomy.folder)) > 1
    for one, other in zip(read_history(roomy.folder), read_history(cramped.folder), strict=True):
        assert one == pytest.approx(other, rel=1e-3)
    np.testing.assert_allclose(weights_of(cramped), weights_of(roomy), atol=1e-4)
