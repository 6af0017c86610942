import gc
import os
import random
import runpy
import shutil

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The networks are tiny and the tests run side by side, so more threads would only wait for each other.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# They also run for less time than XLA takes to optimise them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

import keras_resnet as kr
from tests.helpers import ROOT, TINY, picture, write_photos
from tests.shapes import SMALL_DETECTOR, write_shapes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# These have the longest files. Left for last, one of them would keep a worker busy while the other is idle.
SLOW_FOLDERS = ("search", "training", "tasks", "serving", "inference", "studies", "stored", "tests", "runtime")


def pytest_configure(config):
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests/site")])
    runpy.run_path(ROOT / "tests/site/sitecustomize.py")
    # xdist would start with the files that have the most tests, which are the quickest.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    rank = {folder: number for number, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda item: rank.get(item.path.parent.name, len(rank)))


@pytest.fixture(autouse=True)
def seeded():
    """Keras draws initial weights from Python's generator, so no test depends on chance or on those before it."""
    random.seed(0)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """TensorFlow keeps much of each graph for ever. Each later collection would look through it all again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def replay_in_new_process():
    """A new process for each export's check would spend seconds on importing TensorFlow. Gives what starts one."""
    from keras_resnet.serving import session

    real = session.replay_in_new_process
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "replay_in_new_process", session.replay)
        yield real


@pytest.fixture
def fresh_process(replay_in_new_process, monkeypatch):
    """An export is checked in a new process, as a user's is."""
    monkeypatch.setattr("keras_resnet.serving.session.replay_in_new_process", replay_in_new_process)


@pytest.fixture
def in_process(monkeypatch):
    """Trials run in the test's own process, which has loaded the libraries, and latency is not timed."""
    from keras_resnet.runtime.forkserver import ForkServer
    from keras_resnet.search import trial

    monkeypatch.setattr(ForkServer, "start", lambda _: None)
    monkeypatch.setattr(ForkServer, "run", lambda _, arguments, *__, **___: trial.main(*arguments))
    monkeypatch.setattr(trial, "serving_latency_ms", lambda model: model.count_params() / 1000)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """`shared(name, fill)` is a folder that `fill(folder)` fills once for all of xdist's workers. Only read it."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "shared"
    root.mkdir(exist_ok=True)

    def folder(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                (root / name).mkdir()
                random.seed(0)
                fill(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return folder


@pytest.fixture(scope="session")
def trained(shared):
    """`trained(name, data, **settings)` is a run that is trained once for all workers."""

    def run(name, data, **settings):
        from keras_resnet.training.report import TrainedRun

        return TrainedRun.open(shared(name, lambda folder: kr.train(data, folder / "run", **settings)) / "run")

    return run


@pytest.fixture(scope="session", autouse=True)
def keras_home(shared):
    """Exports note their runs there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_HOME", str(shared("keras", lambda folder: None)))
        yield


@pytest.fixture(scope="session")
def digits_run(trained):
    """100 steps, the fewest after which a run keeps its moving batch-norm statistics."""
    return trained("digits", "digits", stages=(2, 2), width=0.75, epochs=5, batch_size=60)


@pytest.fixture(scope="session")
def photos(shared):
    return shared("photos", lambda root: (write_photos(root / "Train", 12), write_photos(root / "test", 4, seed=1)))


@pytest.fixture(scope="session")
def photo_run(photos, trained):
    return trained("photo", photos, weights="none", size=72, epochs=20, batch_size=10, family="imagenet", **TINY)


@pytest.fixture(scope="session")
def backbone_run(trained):
    """Four stages, as pretrained networks have, with other classes than the photos'."""
    x, y = np.stack([picture(64, 64, seed) for seed in range(16)]), np.arange(16) % 2
    options = {"stages": (1, 1, 1, 1), "width": 0.25, "family": "imagenet", "stem": "7x7", "val_fraction": 0}
    return trained("backbone", (x, y), epochs=1, precision="float32", **options)


@pytest.fixture(scope="session")
def shapes(shared):
    return shared("shapes", lambda root: (write_shapes(root / "train", 120), write_shapes(root / "test", 24, seed=1)))


@pytest.fixture(scope="session")
def detector_run(shapes, trained):
    return trained("detector", shapes, **SMALL_DETECTOR)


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
