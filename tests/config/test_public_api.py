import inspect

from mypy import api

import keras_resnet as kr
from tests.helpers import ROOT


def test_each_builder_has_its_own_signature_and_docstring():
    parameters = inspect.signature(kr.ResNet50).parameters
    assert "depth" not in parameters and parameters["include_top"].default is True
    assert (kr.ResNet50.__name__, kr.ResNet50.__doc__[:15]) == ("ResNet50", "Build ResNet-50")


def test_a_type_checker_sees_the_api(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    program = "\n".join(["import keras_resnet as kr", *(f"reveal_type(kr.{name})" for name in kr.__all__)])
    mistakes = "\nkr.train('a', 'b', config=5)\nkr.ResNet50(classes='many')\nkr.train('a', 'b').folder + 1"
    lines = api.run(
        [
            "--config-file=",
            "--ignore-missing-imports",
            "--follow-imports=silent",
            "--no-site-packages",
            "--cache-dir",
            str(tmp_path),
            "-c",
            program + mistakes,
        ]
    )[0].splitlines()
    revealed = [line.partition("Revealed type is ")[2] for line in lines if "Revealed" in line]
    assert len(revealed) == len(kr.__all__) and all(each.startswith('"def ') for each in revealed)
    assert sum(": error:" in line for line in lines) == 3
