import os
import random

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The networks are tiny and the tests run side by side, so more threads would only wait for each other.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import settings

import keras_resnet as kr
from tests.helpers import TINY, picture, write_photos
from tests.shapes import SMALL_DETECTOR, write_shapes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """Keras draws initial weights from Python's generator, so no test depends on chance or on those before it."""
    random.seed(0)


@pytest.fixture(scope="session", autouse=True)
def keras_home(tmp_path_factory):
    """Exports note their runs there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        yield


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """100 steps, the fewest after which a run keeps its moving batch-norm statistics."""
    out = tmp_path_factory.mktemp("digits") / "run"
    return kr.train("digits", out, stages=(2, 2), width=0.75, epochs=5, batch_size=60)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_photos(root / "Train", 12, seed=0)
    write_photos(root / "test", 4, seed=1)
    return root


@pytest.fixture(scope="session")
def photo_run(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("photo") / "run"
    return kr.train(photos, out, weights="none", size=72, epochs=20, batch_size=10, family="imagenet", **TINY)


@pytest.fixture(scope="session")
def backbone_run(tmp_path_factory):
    """Four stages, as pretrained networks have, with other classes than the photos'."""
    x, y = np.stack([picture(64, 64, seed) for seed in range(16)]), np.arange(16) % 2
    options = {"stages": (1, 1, 1, 1), "width": 0.25, "family": "imagenet", "stem": "7x7", "val_fraction": 0}
    return kr.train((x, y), tmp_path_factory.mktemp("base"), epochs=1, precision="float32", **options)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    write_shapes(root / "train", 120)
    write_shapes(root / "test", 24, seed=1)
    return root


@pytest.fixture(scope="session")
def detector_run(shapes, tmp_path_factory):
    return kr.train(shapes, tmp_path_factory.mktemp("detector") / "run", **SMALL_DETECTOR)


@pytest.fixture(scope="session")
def hub():
    """Where the weights are neither cached nor to be had, a test skips, but in CI it fails."""
    from keras_resnet.models.pretrained.sources import open_weights

    def weights(name):
        try:
            return open_weights(name)
        except kr.UserError as error:
            if "can't be had" not in str(error) or os.environ.get("CI"):
                raise
            pytest.skip(str(error))

    return weights
