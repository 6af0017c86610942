import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import keras_resnet as kr


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """Unpack the test module's `ARCHIVE`, and work in there."""
    with tarfile.open(Path(__file__).with_name(request.module.ARCHIVE)) as archive:
        archive.extractall(tmp_path, filter="data")
    # The records hold absolute paths, and were written under /fixtures.
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace('"/fixtures/', f'"{tmp_path}/'))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def assert_answers(stored):
    def check(model, name, tolerance=1e-4):
        found = kr.load(model).predict(sorted(Path("photos/test").rglob("*.jpg")))
        np.testing.assert_allclose(found, json.loads(Path("probabilities.json").read_text())[name], atol=tolerance)

    return check
