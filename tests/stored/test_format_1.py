"""Folders written by version 0.1.0 (commit f6bd626) open, score the same, resume and export.

The archive holds its photos, the folders without their pages and figures, and each model's probabilities for the
test photos. The photos are 3:1, the classes are called 0 and 1, and one training photo is a re-saved test photo.
A new run would therefore choose another resize, other flips and another split than these recorded.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.training.history import read_history

ARCHIVE = "format-1.tar.xz"
STEPS = {"batch_size": 4, "precision": "float32"}
SCRATCH = {"stages": "1", "width": 0.25, "size": 16, "epochs": 4, "weights": "none", "family": "cifar", **STEPS}


@pytest.mark.parametrize("name", ["run", "search", "export"])
def test_finished_folders_open_and_score_the_same(assert_answers, name):
    assert_answers(name, name)
    recorded = json.loads(Path("run/run.json").read_text())["metrics"]["test"]
    result = kr.evaluate(name, "photos")
    # One test photo is a copy of a training photo, which that format did not keep apart.
    assert (result["top1"], result["count"], result["fitted_left_out"]) == (recorded["top1"], recorded["count"] - 1, 1)
    files = sorted(Path("photos/test").rglob("*.jpg"))
    losses = -np.log(kr.load(name).predict(files)[range(len(files)), [int(file.parent.name) for file in files]])
    assert losses.mean() == pytest.approx(recorded["loss"], abs=0.01)
    assert np.isclose(result["loss"], (losses.sum() - losses) / result["count"], atol=1e-4).any()


def test_the_same_commands_find_their_work_done(stored, capsys):
    before = Path("run/model.keras").read_bytes()
    assert kr.train("photos", "run", **SCRATCH).metrics == json.loads(Path("run/run.json").read_text())["metrics"]
    assert Path("run/model.keras").read_bytes() == before
    result = json.loads(Path("search/search.json").read_text())["result"]
    assert kr.tune("photos", "search", shortcuts="A,none", **SCRATCH).result == result
    rows = json.loads(Path("study/study.json").read_text())["rows"]
    assert main(["study", "responses", "run", "--data", "photos", "--out", "study", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == rows


def test_a_killed_run_resumes_on_its_recorded_split(assert_answers, capsys):
    split = json.loads(Path("killed-run/split.json").read_text())
    run = kr.train("photos", "killed-run", **SCRATCH)
    assert "Resuming at step 6" in capsys.readouterr().err
    resumed = json.loads(Path("killed-run/split.json").read_text())
    assert [resumed[part] for part in split] == list(split.values())
    assert_answers(run, "run", 2e-3)


def test_a_killed_fine_tune_resumes(assert_answers, capsys):
    settings = {"weights": "run", "recipe": "finetune", "epochs": 2, "learning_rate": 0.02, **STEPS}
    run = kr.train("photos", "killed-finetune", **settings)
    assert "Resuming at step 3" in capsys.readouterr().err
    losses = [row["val_loss"] for row in read_history(run.folder)]
    assert losses[1:] == pytest.approx([0.02515, 0.02334], abs=5e-4)
    # The head was never stored, and is fitted again by today's method.
    assert_answers(run, "finetune", 0.15)


def test_a_killed_search_resumes(assert_answers):
    unbroken = json.loads(Path("search/search.json").read_text())["result"]["trials"]
    search = kr.tune("photos", "killed-search", shortcuts="A,none", **SCRATCH)
    assert [row["val_loss"] for row in search.trials] == pytest.approx([row["val_loss"] for row in unbroken], abs=2e-3)
    assert_answers(search, "search", 2e-3)


def test_a_run_exports_as_the_next_version(assert_answers):
    version = kr.export("run", "export")
    assert version.name == "2"
    assert_answers(version, "export")
