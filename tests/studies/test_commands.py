import json

import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.data.sources import open_data
from keras_resnet.studies import architectures
from tests.helpers import TINY, first_labels, stripes, stripes_file


def study(capsys, out, *arguments):
    assert main(["study", *map(str, arguments), "--out", str(out), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert rows == json.loads((out / "study.json").read_text())["rows"]
    assert "data:image/png" in (out / "report.html").read_text()
    return rows


def test_degradation_trains_twins_and_resumes(tmp_path, capsys, monkeypatch):
    arguments = ["degradation", stripes_file(tmp_path / "d.npz"), "--depths=5,8", "--block=single", "--width=0.25"]
    rows = study(capsys, tmp_path / "study", *arguments, "--epochs", "1")
    assert [row["network"] for row in rows] == ["plain-5", "plain-8", "resnet-5", "resnet-8"]
    assert rows[1]["parameters"] == rows[3]["parameters"] > rows[0]["parameters"]
    assert rows[3]["test_error"] == 1 - kr.evaluate(tmp_path / "study/resnet-8", tmp_path / "d.npz")["top1"]
    monkeypatch.delattr(architectures, "run_job")
    assert study(capsys, tmp_path / "study", *arguments, "--epochs", "1") == rows


def test_the_shortcuts_study_builds_each_variant(tmp_path, capsys, monkeypatch):
    """Training itself is covered by the degradation study."""

    def build_only(job, folder):
        model = job.build()
        return {"parameters": model.count_params(), "depth": job.plan.architecture.depth, "layers": len(model.layers)}

    monkeypatch.setattr(architectures, "_train", build_only)
    rows = {row["network"]: row for row in study(capsys, tmp_path, "shortcuts", "digits", "--depth", "8")}
    size = {name: row["parameters"] for name, row in rows.items()}
    assert size["A"] == size["none"] == size["scaled-0.5"] == size["one-layer-branch"] < size["B"] < size["C"]
    assert size["concatenation"] > size["C"] and {row["depth"] for row in rows.values()} == {8}
    assert rows["scaled-0.5"]["layers"] == rows["A"]["layers"] + 3


def test_studies_of_a_trained_model(digits_run, tmp_path, capsys):
    request = [digits_run.folder, "--data", "digits", "--samples", "2"]
    lesions = study(capsys, tmp_path / "lesion", "lesion", *request)
    assert lesions[0]["error"] == pytest.approx(1 - digits_run.metrics["test_top1"])
    worst = max((row for row in lesions if row["lesion"] == "drop one"), key=lambda row: row["error"])
    model, test = digits_run.load_model(), open_data("digits").splits["test"]
    silenced = model.get_layer("stage{}_block{}_bn2".format(*worst["blocks"].split(".")))
    silenced.set_weights([np.zeros_like(weight) for weight in silenced.get_weights()])
    wrong = np.argmax(model(test.store[test.rows]), 1) != first_labels(test)
    assert lesions[0]["error"] < worst["error"] == pytest.approx(wrong.mean())
    paths = study(capsys, tmp_path / "paths", "paths", *request)
    assert [row["paths"] for row in paths] == [1, 4, 6, 4, 1]
    assert paths[2]["total_gradient"] == 6 * paths[2]["gradient"] > 0
    assert len(study(capsys, tmp_path / "responses", "responses", digits_run.folder, *request)) == 18


def test_cost_counts_vgg_too(tmp_path, capsys):
    rows = {row["network"]: row for row in study(capsys, tmp_path, "cost")}
    assert (rows["VGG-19"]["parameters"], round(rows["VGG-19"]["multiply_adds"] / 1e9, 1)) == (143_667_240, 19.6)


def test_what_does_not_apply_to_a_plain_net_is_said(tmp_path, capsys):
    run = kr.train(stripes_file(tmp_path / "d.npz"), tmp_path / "plain", shortcut="none", epochs=1, **TINY)
    for name, message in ("lesion", "no identity shortcut"), ("paths", "one path"):
        assert (
            main(["study", name, str(run.folder), "--data", str(tmp_path / "d.npz"), "--out", str(tmp_path / name)])
            == 1
        )
        assert message in capsys.readouterr().err
    with pytest.raises(kr.UserError, match="can't grow"):
        kr.train(stripes(), tmp_path / "deeper", weights=run.folder, stages=(2, 2))


def test_growing_starts_from_the_parents_answers(digits_run, tmp_path):
    x = stripes(4)[0]
    np.testing.assert_allclose(kr.ResNet([3, 2], weights=digits_run)(x), digits_run.load_model()(x), atol=1e-5)
    run = kr.train("digits", tmp_path, weights=digits_run.folder, stages=(3, 2), epochs=2)
    assert run.record.settings.recipe.name == "fast" and run.metrics["test_top1"] > 0.93
    assert np.abs(run.load_model().get_layer("stage1_block3_bn2").gamma).max() > 0


def test_pruning_meets_its_limit_and_leaves_an_ordinary_run(digits_run, tmp_path):
    limit = digits_run.metrics["parameters"] - 1
    with pytest.raises(kr.UserError, match="can't be met"):
        kr.prune(digits_run, tmp_path / "run", max_params=10)
    run = kr.prune(digits_run, tmp_path / "run", max_params=limit, epochs=2)
    assert sum(run.record.settings.architecture.stages) == 3 and run.metrics["parameters"] <= limit
    assert (run.folder / "split.json").read_text() == (digits_run.folder / "split.json").read_text()
    assert kr.evaluate(kr.export(run, tmp_path / "served"), "digits")["top1"] == run.metrics["test_top1"] > 0.93


def test_pruning_discards_fine_tuning_that_does_harm(digits_run, tmp_path, monkeypatch):
    from keras_resnet.studies import prune

    usual = prune._recovery_recipe
    monkeypatch.setattr(prune, "_recovery_recipe", lambda *given: usual(*given).replace(learning_rate=3, steps=2))
    run = kr.prune(digits_run, tmp_path / "run", max_params=digits_run.metrics["parameters"] - 1, epochs=1)
    before = 1 - json.loads((run.folder / "pruning.json").read_text())["steps"][-1]["val_error"]
    assert run.metrics["val_top1"] == pytest.approx(before)
    assert "were discarded" in (run.folder / "report.html").read_text()
