"""Folders written by version 0.2.0 open, answer the same, resume and export. The archive is made as format 1's."""

import json
from pathlib import Path

import pytest

import keras_resnet as kr
from keras_resnet.training.history import read_history

ARCHIVE = "format-2.tar.xz"
STEPS = {"batch_size": 4, "precision": "float32", "epochs": 2}


@pytest.mark.parametrize("name", ["run", "finetune", "search", "export"])
def test_finished_folders_answer_the_same(assert_answers, name):
    assert_answers(name, name)


def test_a_finished_search_has_nothing_left_to_do(stored):
    result = json.loads(Path("search/search.json").read_text())["result"]
    settings = {"stages": "1", "width": 0.25, "size": 16, "weights": "none", "family": "cifar", **STEPS}
    assert kr.tune("photos", "search", shortcuts="A,none", **settings).result == result
    assert len(kr.load_tuner("search").get_best_hyperparameters(2)) == 2


def test_a_killed_fine_tune_goes_on_with_its_own_head_and_phases(stored, capsys):
    run = kr.train("photos", "killed-finetune", weights="run", recipe="finetune", learning_rate=0.02, **STEPS)
    assert "Resuming at step 3" in capsys.readouterr().err
    resumed, unbroken = ([row["val_loss"] for row in read_history(f)[1:3]] for f in (run.folder, Path("finetune")))
    # It now goes on from images, and no longer from cached feature maps.
    assert resumed[0] == unbroken[0] and resumed[1] == pytest.approx(unbroken[1], abs=0.01)


def test_a_run_exports_as_the_next_version(assert_answers):
    assert_answers(kr.export("finetune", "export"), "export")
