"""JAX without TensorFlow, and data parallelism against one device."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.training.history import read_history
from tests.helpers import ROOT, finish, python, start, stripes_file, weights_of, write_photos

SETTINGS = {"stages": "1", "width": 0.25, "epochs": 2, "batch_size": 16, "recipe": "paper"}
# Each argument is a run's data, folder and settings. A process costs seconds, so one makes several.
TRAIN = """
import json, sys, keras_resnet as kr
from keras_resnet.training import steps
for data, folder, settings, resident in map(json.loads, sys.argv[1:]):
    steps.residence_pays = lambda runtime: resident
    print(kr.train(data, folder, **settings).record.runtime.devices)
"""
TWO_TF_DEVICES = """
import keras_resnet, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""
TWO_JAX_DEVICES = "--xla_force_host_platform_device_count=2"


def job(data, folder, settings=SETTINGS, resident=False):
    return json.dumps([str(data), str(folder), settings, resident])


@pytest.fixture(scope="module")
def with_jax(shared):
    """The processes share what they compile."""
    cache = str(shared("jax-cache", lambda folder: None))
    return {
        "KERAS_BACKEND": "jax",
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@pytest.fixture(scope="module")
def jax_alone(tmp_path_factory, with_jax):
    """An environment in which TensorFlow can be neither found nor imported."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None\n")
    return with_jax | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT), os.environ.get("PYTHONPATH", "")])}


@pytest.fixture(scope="module")
def on_jax(shared, jax_alone):
    def fill(folder):
        assert python(TRAIN, job(stripes_file(folder / "data.npz"), folder / "one"), **jax_alone) == "1\n"

    folder = shared("on-jax", fill)
    return folder / "data.npz", folder / "one"


def test_a_users_own_fit_runs_on_jax_without_tensorflow(jax_alone, tmp_path):
    code = """
import sys
import keras_resnet as kr
from tests.training.test_own_fit_is_honest import check_callbacks, check_held_out
check_callbacks(sys.argv[2], "rts", False)
check_held_out(sys.argv[1], kr.dataset(sys.argv[1], size=16, batch_size=10))
"""
    python(code, write_photos(tmp_path / "photos", 14), tmp_path / "report", **jax_alone)


def test_a_jax_search_runs_without_tensorflow(on_jax, jax_alone, tmp_path):
    flags = ["--stages", "1", "--width", "0.25", "--shortcuts", "A", "--epochs", "6", "--batch-size", "8", "--json"]
    output, errors = finish(start("tune", on_jax[0], "--out", tmp_path / "search", *flags, **jax_alone))
    assert json.loads(output)["best"]["test_top1"] == 1 and "Running jax on CPU" in errors
    assert "needs TensorFlow" in finish(start("export", on_jax[1], tmp_path / "served", **jax_alone), 1)[1]


def test_a_jax_model_exports(on_jax, with_jax, tmp_path):
    finish(start("export", on_jax[1], tmp_path / "served", **with_jax))
    x = np.load(on_jax[0])["x_test"]
    np.testing.assert_allclose(kr.load(tmp_path / "served").predict(x), kr.load(on_jax[1]).predict(x), atol=1e-4)


def test_two_jax_devices_match_one(on_jax, jax_alone, tmp_path):
    jobs = job(on_jax[0], tmp_path / "fed"), job(on_jax[0], tmp_path / "resident", resident=True)
    assert python(TRAIN, *jobs, XLA_FLAGS=TWO_JAX_DEVICES, **jax_alone) == "2\n2\n"
    for name in "fed", "resident":
        np.testing.assert_allclose(weights_of(tmp_path / name), weights_of(on_jax[1]), atol=2e-3)


def test_two_jax_hosts_match_one(on_jax, jax_alone, tmp_path):
    """In a network namespace with loopback alone, because JAX's collectives choose their own interface."""
    isolated = ["unshare", "--user", "--map-root-user", "--net", "--uts", "sh", "-ec"]
    setup = "ip link set lo up; hostname localhost"
    if not shutil.which("unshare") or subprocess.run([*isolated, setup], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and user namespaces")
    both = f'{setup}; KERAS_DISTRIBUTION_PROCESS_ID=1 "$@" & KERAS_DISTRIBUTION_PROCESS_ID=0 "$@"; wait $!'
    cluster = {"KERAS_DISTRIBUTION_NUM_PROCESSES": "2", "KERAS_DISTRIBUTION_JOB_ADDRESSES": "127.0.0.1:8476"}
    arguments = ("-c", TRAIN, job(on_jax[0], tmp_path))
    _, errors = finish(start(*arguments, module=None, prefix=[*isolated, both, "sh"], **cluster, **jax_alone))
    assert errors.count("Epoch 1/2") == 1 and "in 2 host(s)" in errors
    np.testing.assert_allclose(weights_of(tmp_path), weights_of(on_jax[1]), atol=2e-3)


def test_two_tensorflow_devices_match_one_and_train_batch_norm_under_xla(on_jax, tmp_path):
    """Each replica has its own batch statistics, so only frozen batch norm makes the mathematics the same."""
    data, parent = on_jax
    frozen = {"weights": str(parent), "epochs": 1, "batch_size": 64, "learning_rate": 0.003, "train_images": 400}
    frozen |= {"xla": True, "precision": "float32"}
    live = SETTINGS | {"recipe": "fast", "epochs": 8, "xla": True}
    kr.train("digits", tmp_path / "one", **frozen)
    jobs = job("digits", tmp_path / "two", frozen), job(data, tmp_path / "live", live, resident=True)
    assert python(TWO_TF_DEVICES + TRAIN, *jobs) == "2\n2\n"
    for one, two in zip(read_history(tmp_path / "one"), read_history(tmp_path / "two"), strict=True):
        assert (two["loss"], two["val_loss"]) == pytest.approx((one["loss"], one["val_loss"]), rel=2e-3)
    assert kr.evaluate(tmp_path / "live", data)["top1"] == 1


def test_several_tensorflow_hosts_are_pointed_to_jax(monkeypatch):
    from keras_resnet.runtime.devices import find_devices

    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}}')
    with pytest.raises(kr.UserError, match="KERAS_BACKEND=jax"):
        find_devices.__wrapped__()
