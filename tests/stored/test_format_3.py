"""Folders written by version 0.3.0 (commit 79b261e) open, answer the same, resume and export.

The archive is made as format 1's. `head` is a fine-tune of `run` that fitted only its head, `export` is its SavedModel,
and `own.keras` comes from `kr.fit_head`. `boxes.json` has each detector's best boxes for the test shapes.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_resnet as kr

ARCHIVE = "format-3.tar.xz"
STEPS = {"batch_size": 4, "precision": "float32", "epochs": 2}
SCRATCH = {"stages": "1", "width": 0.25, "size": 16, "weights": "none", "family": "cifar", **STEPS}


def assert_boxes(model, name):
    found = kr.load(model).predict(sorted(Path("shapes/test").glob("*.png")))
    for boxes, expected in zip(found, json.loads(Path("boxes.json").read_text())[name], strict=True):
        np.testing.assert_allclose(np.c_[boxes.pixels, boxes.classes, boxes.scores][:5], expected, rtol=1e-3, atol=1e-4)


def flags(model):
    """Of the test photos, and then of a white picture."""
    images = [*sorted(Path("photos/test").rglob("*.jpg")), Image.new("RGB", (16, 16), "white")]
    return [row["unfamiliar"] for row in kr.load(model).predict(images, labels=True)]


@pytest.mark.parametrize("name", ["run", "head", "multilabel", "search", "own.keras", "export", "onnx", "litert"])
def test_finished_models_answer_the_same(assert_answers, name):
    assert_answers(name, name)


def test_a_detector_and_its_exports_find_the_same_boxes(stored):
    assert_boxes("detector", "detector")
    assert_boxes("detector-export", "detector-export")
    assert_boxes(kr.export("detector", "detector-export"), "detector-export")


def test_the_same_commands_find_their_work_done(stored):
    finetune = {"weights": "run", "recipe": "finetune", "precision": "float32"}
    detect = {"weights": "none", "stages": "1,1,1", "family": "imagenet", "width": 0.0625, "size": "64x64", **STEPS}
    for data, name, settings in [
        ("photos", "run", SCRATCH),
        ("photos", "head", finetune),
        ("tagged", "multilabel", SCRATCH),
        ("shapes", "detector", detect),
    ]:
        before = Path(name, "model.keras").read_bytes(), json.loads(Path(name, "run.json").read_text())["metrics"]
        metrics = kr.train(data, name, **settings).metrics
        assert (Path(name, "model.keras").read_bytes(), metrics) == before
    result = json.loads(Path("search/search.json").read_text())["result"]
    assert kr.tune("photos", "search", shortcuts="A,none", **SCRATCH).result == result


def test_a_killed_run_resumes(assert_answers, capsys):
    run = kr.train("photos", "killed-run", **SCRATCH)
    assert "Resuming at step 6" in capsys.readouterr().err
    assert_answers(run, "run", 2e-3)


def test_a_killed_search_resumes(assert_answers):
    unbroken = json.loads(Path("search/search.json").read_text())["result"]["trials"]
    search = kr.tune("photos", "killed-search", shortcuts="A,none", **SCRATCH)
    assert [row["val_loss"] for row in search.trials] == pytest.approx([row["val_loss"] for row in unbroken], abs=2e-3)
    assert_answers(search, "search", 2e-3)


def test_a_run_that_kept_features_flags_photos_and_exports_without_them(assert_answers):
    version = kr.export("head", "export")
    assert version.name == "2"
    assert_answers(version, "export")
    assert flags("head") == flags("export/1") == flags(version) == [False, False, False, True]
    features = np.load("head/familiarity.npz")["references"].astype(np.float32)
    old, new = (Path(f"export/{number}/saved_model.pb").read_bytes() for number in (1, 2))
    assert all(row.tobytes() in old and row.tobytes() not in new for row in features)
    assert kr.load("export/1").run.folder == kr.load(version).run.folder == Path("head").resolve()


@pytest.mark.parametrize("name", ["multilabel", "own.keras"])
def test_other_models_export(assert_answers, name):
    assert_answers(kr.export(name, "new", format="onnx"), name)
