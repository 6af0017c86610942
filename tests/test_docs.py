"""The code of the README, the tutorial and the notebook runs as written, with small networks and images."""

import inspect
import json
import re

import keras
import matplotlib
import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.training.dataset import OPTIONS
from tests.helpers import COLOURS, ROOT, write_photos


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def cells(notebook):
    listed = json.loads((ROOT / notebook).read_text())["cells"]
    return ["".join(cell["source"]) for cell in listed if cell["cell_type"] == "code"]


@pytest.fixture
def reader(backbone_run, tmp_path, monkeypatch):
    """A folder with photos/, in which "imagenet" is a small run."""

    def small(**options):
        pretrained = options.pop("weights", None) == "imagenet"
        return kr.ResNet(**options, **({"weights": backbone_run} if pretrained else {"stages": (1, 1), "width": 0.25}))

    train, dataset = kr.train, kr.dataset
    monkeypatch.setattr(kr, "dataset", lambda *args, **options: dataset(*args, **options and options | {"size": 72}))
    monkeypatch.setattr(
        kr, "train", lambda *args, depth, **options: train(*args, weights=backbone_run, size=72, **options)
    )
    for name in ("ResNet18", "ResNet50"):
        monkeypatch.setattr(kr, name, small)
    matplotlib.use("agg")
    write_photos(tmp_path / "photos", 7, seed=2)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "code",
    [blocks("README.md"), blocks("docs/fit.md"), cells("examples/own_fit.ipynb")],
    ids=["readme", "fit", "notebook"],
)
def test_the_code_ends_in_an_export_that_answers_as_the_model_does(code, reader):
    names = {}
    for block in code:
        exec(block, names)
    data, export = names["data"], kr.load("saved_models/photos")
    assert set(export.class_names) == set(COLOURS) and export.preprocessing == data.preprocessing
    served = export.predict([reader / "photos" / name for name in data.files["val"]])
    np.testing.assert_allclose(served, names["model"].predict(data.val, verbose=0), atol=0.02)
    assert kr.evaluate(export, "photos/")["top1"] > 0.8
    if "kr.Report" in "".join(code):
        page = (reader / "report/report.html").read_text()
        assert "Validation accuracy" in page and "AdamW" in page and "Recipe" not in page
        assert len((reader / "report/history.csv").read_text().splitlines()) == 4


def test_the_calls_for_keras_applications_users_run():
    table = (ROOT / "docs/fit.md").read_text().partition("## Coming from")[2]
    model = kr.ResNet([1, 1, 1, 1], width=0.125, input_shape=(32, 32, 3), classes=2)
    calls = re.findall(r"`((?:kr|model)\.[^`]+)`", table)
    assert len(calls) > 10
    for call in calls:
        # The builders' arguments are tried on a small network without pretrained weights.
        call = re.sub(r'(ResNet|Backbone)(50\(|\(50)(weights="imagenet"(, )?)?', r"\1([1], width=0.125, ", call)
        result = eval(call, {"kr": kr, "model": model, "x": np.full((1, 32, 32, 3), 99)})
        assert result is None or isinstance(result, keras.Layer | list)


def test_the_reference_has_every_public_name_and_only_real_arguments():
    page = (ROOT / "docs/api.md").read_text()
    assert set(re.findall(r"`kr\.(\w+)", page)) == set(kr.__all__)
    for name, listed in re.findall(r"`kr\.(\w+)\(([^`]*)\)`", page):
        parameters = set(inspect.signature(getattr(kr, name)).parameters)
        parameters |= set(OPTIONS) if name == "dataset" else set()
        assert set(re.findall(r"\w+", listed)) <= parameters, name
