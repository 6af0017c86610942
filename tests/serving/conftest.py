import pytest

import keras_resnet as kr
from keras_resnet.serving.session import ServedModel


@pytest.fixture(scope="session")
def version(photo_run, shared):
    return shared("colours export", lambda folder: kr.export(photo_run, folder / "colours")) / "colours/1"


@pytest.fixture(scope="session")
def served(version):
    return ServedModel(version)


@pytest.fixture(scope="session")
def digits_version(digits_run, shared):
    return shared("digits export", lambda folder: kr.export(digits_run, folder, class_names="abcdefghij")) / "1"
