"""Numbers to predict, through every command."""

import csv
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

import keras_resnet as kr
from keras_resnet.config.data import DataOptions
from keras_resnet.config.model import ModelInterface, TargetScale
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.sources import open_data
from keras_resnet.serving.session import ServedModel
from keras_resnet.tasks import task_of, task_of_reply
from tests.helpers import command

NAMES = ["<price>", "tilt"]
SETTINGS = {"stages": "1", "width": 0.5, "epochs": 8, "batch_size": 16}


def bars(count, seed):
    """The price follows the red of the left half, and the tilt, from -1 to 1, the green of the right."""
    rng = np.random.default_rng(seed)
    images, levels = rng.integers(0, 40, (count, 12, 12, 3), np.uint8), rng.integers(0, 201, (count, 2), np.uint8)
    images[:, :, :6, 0] += levels[:, 0, None, None]
    images[:, :, 6:, 1] += levels[:, 1, None, None]
    return images, (levels * [250.5, 0.01] + [100_000, -1] + rng.normal(0, [500, 0.02], (count, 2))).round(2)


def task_with(*margins):
    scales = [TargetScale(margin=margin) for margin in margins]
    names, size = tuple("abc"[: len(margins)]), Preprocessing(height=8, width=8)
    return task_of(ModelInterface(task="regress", class_names=names, target_scales=scales, preprocessing=size))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("bars")
    for part, count in ("train", 200), ("test", 60):
        rows = [f"image;{';'.join(NAMES)}"]
        for number, (image, values) in enumerate(zip(*bars(count, count), strict=True)):
            Image.fromarray(image).save(root / f"{part}{number:03}.png")
            # Some tilts were not measured.
            cells = [str(each).replace(".", ",") for each in values[: 1 + bool(number % 20)]]
            rows.append(";".join([f"{part}{number:03}.png", *cells, ""][:3]))
        (root / f"{part}.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    return kr.train(folder, tmp_path_factory.mktemp("run"), weights="none", **SETTINGS)


def test_scores_equal_scikit_learns():
    rng = np.random.default_rng(0)
    targets = rng.normal([1e6, -1], [50, 1], (80, 2))
    answers = targets + rng.normal(0, [20, 0.5], (80, 2))
    scores, medians = task_with(20, 9).score(answers, targets), np.tile(np.median(targets, 0), (80, 1))
    for key, measure in {"mae": mean_absolute_error, "rmse": root_mean_squared_error, "r2": r2_score}.items():
        assert (scores[key], scores["median"][key]) == pytest.approx([measure(targets, x) for x in (answers, medians)])
        assert scores[f"{key}_interval"][0] < scores[key] < scores[f"{key}_interval"][1]
    assert scores["coverage"] == (np.abs(answers - targets) <= [20, 9]).mean()


def test_the_interval_covers_nine_in_ten_new_values_even_from_few_errors():
    rng, shares = np.random.default_rng(0), []
    for _ in range(300):
        (scale,) = task_with(0).calibrated(rng.laplace(size=(19, 1)), np.zeros((19, 1)))["target_scales"]
        shares.append(1 - np.exp(-scale.margin))
    assert np.mean(shares) == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1.5", "-1", "2e-1", "NA"], {}, [1.5, -1, 0.2]),
        (["1,5", "\N{MINUS SIGN}1", "1.250,25", ""], {}, [1.5, -1, 1250.25]),
        (["1,250.5", "2,000", "3"], {}, [1250.5, 2000, 3]),
        ([f"{n}.5 %" for n in range(12)], {}, [n + 0.5 for n in range(12)]),
        (["1", "1,5", "2", "2,5", "4,5", "4", "5"], {}, [1, 1.5, 2, 2.5, 4.5, 4, 5]),
        (["1.250", "0.750", "1,5"], {}, "1.250, whose mark"),
        (["900", *(f"{n}.5k" for n in range(12))], {}, "mixes the units k and none"),
        (["0", "1", "4"], {"task": "regress"}, [0, 1, 4]),
        ([str(7 * (n // 2)) for n in range(24)], {}, "from 0 to 77. Give --task regress .* or --task classify"),
        ([f"1,{25 * (n // 2):03},000" for n in range(24)], {}, "from 1e.06 to 1.275e.06. Give --task regress"),
        (["1,025,000", "950,000"], {"task": "regress"}, [1_025_000, 950_000]),
        ([f"{n // 2 + 1}0,000" for n in range(24)], {}, "decimals or thousands"),
        (["1,250", "980", "2,500"], {"task": "regress"}, "decimals or thousands"),
        (["1.5", "2.5", "3.5", "4.5", "?"], {}, r"'\?', which is no number"),
        ([f"{n}.5 {'kg' if n else 'g'}" for n in range(12)], {}, "mixes the units"),
        (["1.5", "2.5", "1.5"], {"task": "classify"}, ("1.5", "2.5")),
        (["1", "2", "3", "1,2", "2,3"] * 2, {}, ("1", "2", "3")),
        (["2.5mg", "5mg", "5mg"], {}, ("2.5mg", "5mg")),
    ],
)
def test_a_list_gives_numbers_or_classes_or_asks(folder, tmp_path, cells, options, expected):
    rows = [f"{folder}/train{number:03}.png\t{cell}" for number, cell in enumerate(cells)]
    (path := tmp_path / "list.tsv").write_text("\n".join(["image\tweight", *rows]))
    options = DataOptions(**options)
    if isinstance(expected, str):
        with pytest.raises(kr.UserError, match=expected):
            open_data(path, options)
    elif isinstance(expected, tuple):
        assert open_data(path, options).class_names == expected
    else:
        assert [each.values[0] for each in open_data(path, options).splits["train"].labels] == expected


def test_arrays_give_numbers_or_ask():
    images, values = bars(40, 0)
    assert (open_data((images, values)).task, open_data((images, values[:, 1])).class_names) == ("regress", ("0",))
    assert open_data((images, values[:, 1].astype(object))).task == "regress"
    soft = np.eye(2)[np.arange(40) % 2] * 0.9 + 0.05
    for data in (images, values[:, 0].round()), (images, soft), tf.data.Dataset.from_tensors((images, soft)):
        with pytest.raises(kr.UserError, match="--task regress"):
            open_data(data)


def test_lists_share_their_targets_by_title_and_an_animal_stays_on_one_side(folder, tmp_path):
    for number in range(24):
        shutil.copy(folder / f"train{number:03}.png", tmp_path / f"{number}.png")
    rows = [f"{n}.png,1.{n // 2 + 1},{n // 2}.5,cow{n // 2}" for n in range(20)]
    (tmp_path / "train.csv").write_text("\n".join(["image,height,weight,cow_id", *rows]))
    (tmp_path / "test.csv").write_text("\n".join(["image,Weight", *(f"{n}.png,{n}.5" for n in range(20, 24))]))
    data = open_data(tmp_path, DataOptions(task="regress"))
    assert data.class_names == ("height", "weight") and len(set(data.splits["train"].groups)) == 10
    assert [each.describe(data.class_names) for each in data.splits["test"].labels][:1] == ["weight 20.5"]


def test_nan_answers_have_no_loss_of_zero_and_few_errors_no_narrow_interval():
    assert np.isnan(task_with(1).losses(np.array([[np.nan]]), np.zeros((1, 1))))
    assert task_with(5).calibrated(np.ones((3, 1)), np.zeros((3, 1)))["target_scales"][0].margin == 5


def test_a_run_learns_in_the_users_units_on_whole_unmirrored_pictures(run, folder, capsys):
    price, tilt = run.metrics["test"]["classes"]
    assert (run.record.task, run.metrics["metric"], price["count"], tilt["count"]) == ("regress", "r2", 60, 57)
    assert price["mae"] < 2500 < 10_000 < price["median_mae"] and tilt["mae"] < 0.1
    assert not run.record.settings.recipe.flip and not run.record.settings.recipe.shift
    assert 0.75 < run.metrics["test"]["coverage"] <= 1
    images, values = bars(20, 1)
    assert r2_score(values, keras.saving.load_model(run.folder / "model.keras")(images)) > 0.95
    page = (run.folder / "report.html").read_text()
    assert all(words in page for words in ("Test MAE", "Predicted against true", "Worst mistakes", "&lt;price&gt;"))
    assert "<price>" not in page and "Median baseline" in page and "2 targets" in run._repr_html_()

    assert not command("evaluate", run.folder, "--data", folder, "--json")
    result = json.loads(capsys.readouterr().out)
    assert all(result[key] == pytest.approx(run.metrics["test"][key], 1e-3) for key in ("mae", "rmse", "r2", "count"))
    assert not command("evaluate", run.folder, run.folder, "--data", folder)
    assert f"RMSE: {result['rmse']:,.0f}" in capsys.readouterr().out


def test_predict_gives_values_with_their_intervals(run, folder, tmp_path, capsys):
    file, table = folder / "test001.png", tmp_path / "answers.csv"
    assert not command("predict", run.folder, file, "--json", "--csv", table)
    line, margins = json.loads(capsys.readouterr().out), [each.margin for each in run.record.model.target_scales]
    assert list(line) == ["file", "values", "low", "high"]
    assert (np.abs(line["values"] - bars(60, 60)[1][1]) < [7500, 0.3]).all()
    np.testing.assert_allclose(np.subtract(line["high"], line["low"]) / 2, margins, 1e-3)
    assert not command("predict", run.folder, file, "--csv", table, "--explain", tmp_path)
    assert f"<price> {line['values'][0]:.0f} ({line['low'][0]:.0f} to " in capsys.readouterr().out
    rows = csv.DictReader(table.read_text().splitlines())
    assert [(row["target"], float(row["value"])) for row in rows] == list(zip(NAMES, line["values"], strict=True))


@pytest.mark.parametrize("kind", ["savedmodel", "onnx", "litert"])
def test_exports_answer_as_the_run_does(run, folder, tmp_path, kind):
    version, file = kr.export(run, tmp_path, format=kind), folder / "test001.png"
    assert kr.evaluate(version, folder)["mae"] == pytest.approx(run.metrics["test_mae"], 1e-3)
    if kind == "savedmodel":
        served, (expected,) = (
            ServedModel(version)(image_bytes=[file.read_bytes(), b"bad"]),
            kr.load(run).results([file], 1),
        )
        assert task_of_reply(served).name == "regress" and served["ok"].tolist() == [True, False]
        for key in "values", "low", "high":
            np.testing.assert_allclose(served[key], [expected.line[key], [0, 0]], 1e-4, 1e-4)


def test_the_head_alone_finds_a_wrong_value_and_loses_to_the_run(run, folder, tmp_path):
    images, values = bars(120, 2)
    values[7, 0] += 30_000
    data = {"x_train": images, "y_train": values, "class_names": NAMES}
    np.savez(tmp_path / "bars.npz", **data)
    head = kr.train(tmp_path / "bars.npz", tmp_path / "head", weights=run, epochs=0)
    assert head.metrics["out_of_fold"] and head.metrics["val_r2"] > 0.9 and head.metrics["val"]["count"] == 120
    assert kr.review(head)["suspects"][0]["file"] == "x_train[7]"

    values[:, 0] += 20_000
    biased = kr.train(data, tmp_path / "biased", weights=run, epochs=1)
    good, bad = kr.compare([run, biased], folder, metric="mae")["models"]
    assert bad["mae"] > 3 * good["mae"] and not bad["against_best"]["tied"]


def test_a_search_ranks_the_lowest_error_first(tmp_path):
    images, values = bars(120, 3)
    search = kr.tune((images, values[:, 0]), tmp_path, shortcuts="A", learning_rates="1e-6,0.08", **SETTINGS)
    idle, good = search.trials
    assert good["val_mae"] < idle["val_mae"] / 2 and search.best["name"] == good["name"]


def test_it_trains_in_a_users_own_fit(run, tmp_path):
    (images, values), (new, truth) = bars(160, 4), bars(40, 5)
    data = kr.dataset((images, values[:, 1]), batch_size=16)
    model = kr.ResNet(weights=run, class_names=data.class_names)
    assert kr.fit_head(model, data)["val_r2"] > 0.9
    model.compile(kr.optimizer("finetune", model, data.train, epochs=1), "mae")
    model.fit(data.train, verbose=0, callbacks=[kr.FineTuning(data), kr.Report(tmp_path / "own", data)])
    model.save(tmp_path / "own.keras")
    scores = kr.evaluate(tmp_path / "own.keras", (new, truth[:, 1]))
    assert scores["mae"] < 0.1 and scores["classes"][0]["margin"] < 0.25
    assert "Predicted against true" in (tmp_path / "own/report.html").read_text()


def test_a_model_and_data_of_different_tasks_are_refused(run, digits_run, photos):
    with pytest.raises(kr.UserError, match="predicts numbers, and the data has none"):
        kr.evaluate(run, photos)
    with pytest.raises(kr.UserError):
        kr.evaluate(digits_run, bars(9, 0))
