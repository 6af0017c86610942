import pytest

import keras_resnet as kr
from keras_resnet.serving.session import ServedModel


@pytest.fixture(scope="session")
def version(photo_run, tmp_path_factory):
    return kr.export(photo_run, tmp_path_factory.mktemp("root") / "saved_models" / "colours")


@pytest.fixture(scope="session")
def served(version):
    return ServedModel(version)
