import csv
import json
import shutil

import pytest

from keras_resnet.cli import main
from tests.helpers import TINY_FLAGS, finish, python, start, stripes_file


def test_help_loads_no_framework():
    code = "import sys, keras_resnet.cli as cli; cli.make_parser().format_help(); print({'keras', 'tensorflow'} & set(sys.modules))"  # noqa: E501
    assert python(code) == "set()\n"


def test_results_and_progress_keep_apart_with_no_chatter(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    data = stripes_file(tmp_path / "data.npz")
    output, errors = finish(start("train", data, "--out", tmp_path / "run", "--epochs", "1", "--json", *TINY_FLAGS))
    assert json.loads(output)["test"]["count"] == 20
    assert [line.split()[0] for line in errors.splitlines()] == ["Classes,", "Data:", "Training", "Running", "Epoch"]


def test_summary(capsys):
    assert main(["summary", "--depth", "20"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["total", "10", "269,722", "40,551,040"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train digits --depth 21", "no depth 21"),
        ("train digits --shortcut X", "shortcut 'X'"),
        ("train digits --epochs -1", "epochs '-1'"),
        ("train absent.npz", "no absent.npz"),
        ("train digits --config absent.yaml", "no config file"),
        ("train digits --depth 20 --weights imagenet", "not 20"),
        ("tune digits --depths 18,20", "one family"),
        ("tune digits --depths 8,9", "no depth 9"),
        ("evaluate ./absent --data digits", "no absent"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(arguments, message, tmp_path, capsys):
    out = [] if arguments.startswith("evaluate") else ["--out", str(tmp_path / "out")]
    assert main([*arguments.split(), *out]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_predict_goes_on_past_a_bad_file_and_names_stay_text(photo_run, photos, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(photos / "test/=red & <b>/0.jpg", "@sum.jpg")
    (tmp_path / "bad.jpg").write_text("no")
    command = ["predict", str(photo_run.folder), "bad.jpg", "@sum.jpg", str(photos / "test/green"), "--json", "--csv"]
    assert main([*command, "out.csv"]) == 1
    output, errors = capsys.readouterr()
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["labels"][0] for row in rows] == ["=red & <b>"] + ["green"] * 4 and "bad.jpg" in errors
    assert rows[0]["scores"] == sorted(rows[0]["scores"], reverse=True) and rows[0]["indices"][0] == 0
    table = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert table[2][:3] == ["'@sum.jpg", "'=red & <b>", "0"] and "not a JPEG" in table[1][4]
    assert main([*command, "bad.jpg"]) == 1 and (tmp_path / "bad.jpg").read_text() == "no"


def test_evaluate_says_which_split_it_scored(digits_run, capsys):
    assert main(["evaluate", str(digits_run.folder), "--data", "digits"]) == 0
    assert f"the test split: 359 images\nTop-1: {digits_run.metrics['test_top1']:.2%}" in capsys.readouterr().out
