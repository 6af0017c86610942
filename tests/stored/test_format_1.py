"""Folders written by version 0.1.0 (commit f6bd626) open, score the same, resume and export.

The archive holds its photos, the folders without their pages and figures, and each model's probabilities for the
test photos. The photos are 3:1, the classes are called 0 and 1, and one training photo is a re-saved test photo.
A new run would therefore choose another resize, other flips and another split than these recorded.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.training.history import read_history

STEPS = {"batch_size": 4, "precision": "float32"}
SCRATCH = {"stages": "1", "width": 0.25, "size": 16, "epochs": 4, "weights": "none", "family": "cifar", **STEPS}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    # The records hold absolute paths, and were written under /fixtures.
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace('"/fixtures/', f'"{tmp_path}/'))
    monkeypatch.chdir(tmp_path)


def assert_answers(model, name, tolerance=1e-4):
    found = kr.load(model).predict(sorted(Path("photos/test").rglob("*.jpg")))
    np.testing.assert_allclose(found, json.loads(Path("probabilities.json").read_text())[name], atol=tolerance)


@pytest.mark.parametrize("name", ["run", "search", "export"])
def test_finished_folders_open_and_score_the_same(stored, name):
    assert_answers(name, name)
    recorded = json.loads(Path("run/run.json").read_text())["metrics"]["test"]
    result = kr.evaluate(name, "photos")
    assert (result["top1"], result["count"]) == (recorded["top1"], recorded["count"])
    assert result["loss"] == pytest.approx(recorded["loss"], abs=0.01)


def test_the_same_commands_find_their_work_done(stored, capsys):
    before = Path("run/model.keras").read_bytes()
    assert kr.train("photos", "run", **SCRATCH).metrics == json.loads(Path("run/run.json").read_text())["metrics"]
    assert Path("run/model.keras").read_bytes() == before
    result = json.loads(Path("search/search.json").read_text())["result"]
    assert kr.tune("photos", "search", shortcuts="A,none", **SCRATCH).result == result
    rows = json.loads(Path("study/study.json").read_text())["rows"]
    assert main(["study", "responses", "run", "--data", "photos", "--out", "study", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == rows


def test_a_killed_run_resumes_on_its_recorded_split(stored, capsys):
    split = json.loads(Path("killed-run/split.json").read_text())
    run = kr.train("photos", "killed-run", **SCRATCH)
    assert "Resuming at step 6" in capsys.readouterr().err
    resumed = json.loads(Path("killed-run/split.json").read_text())
    assert [resumed[part] for part in split] == list(split.values())
    assert_answers(run, "run", 2e-3)


def test_a_killed_fine_tune_resumes(stored, capsys):
    settings = {"weights": "run", "recipe": "finetune", "epochs": 2, "learning_rate": 0.02, **STEPS}
    run = kr.train("photos", "killed-finetune", **settings)
    assert "Resuming at step 3" in capsys.readouterr().err
    losses = [row["val_loss"] for row in read_history(run.folder)]
    assert losses == pytest.approx([0.00761, 0.02515, 0.02334], abs=5e-4)
    assert_answers(run, "finetune", 2e-3)


def test_a_killed_search_resumes(stored):
    unbroken = json.loads(Path("search/search.json").read_text())["result"]["trials"]
    search = kr.tune("photos", "killed-search", shortcuts="A,none", **SCRATCH)
    assert [row["val_loss"] for row in search.trials] == pytest.approx([row["val_loss"] for row in unbroken], abs=2e-3)
    assert_answers(search, "search", 2e-3)


def test_a_run_exports_as_the_next_version(stored):
    version = kr.export("run", "export")
    assert version.name == "2"
    assert_answers(version, "export")
