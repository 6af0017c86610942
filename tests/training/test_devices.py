"""JAX without TensorFlow, and data parallelism against one device."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import keras_resnet as kr
from tests.helpers import ROOT, TINY, finish, python, start, stripes_file, weights_of

SETTINGS = {**TINY, "epochs": 2, "batch_size": 16, "recipe": "paper"}
TRAIN = "import json, sys, keras_resnet as kr; print(kr.train(*sys.argv[1:3], **json.loads(sys.argv[3])).record.runtime.devices)"  # noqa: E501
TWO_TF_DEVICES = """
import keras_resnet, tensorflow as tf
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
"""  # noqa: E501
RESIDENT = "from keras_resnet.training import steps\nsteps.residence_pays = lambda runtime: True\n"
TWO_JAX_DEVICES = "--xla_force_host_platform_device_count=2"


@pytest.fixture(scope="module")
def jax_alone(tmp_path_factory):
    """An environment in which TensorFlow can be neither found nor imported."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None\n")
    return {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "PYTHONPATH": f"{folder}:{ROOT}"}


@pytest.fixture(scope="module")
def on_jax(tmp_path_factory, jax_alone):
    data = stripes_file(tmp_path_factory.mktemp("jax") / "data.npz")
    assert python(TRAIN, data, data.parent / "one", json.dumps(SETTINGS), **jax_alone) == "1\n"
    return data, data.parent / "one"


def test_a_jax_search_runs_without_tensorflow(on_jax, jax_alone, tmp_path):
    flags = ["--stages", "1", "--width", "0.25", "--shortcuts", "A", "--epochs", "6", "--batch-size", "8", "--json"]
    output, errors = finish(start("tune", on_jax[0], "--out", tmp_path / "search", *flags, **jax_alone))
    assert json.loads(output)["best"]["test_top1"] == 1 and "Running jax on CPU" in errors
    assert "needs TensorFlow" in finish(start("export", on_jax[1], tmp_path / "served", **jax_alone), 1)[1]


def test_a_jax_model_exports(on_jax, tmp_path):
    finish(start("export", on_jax[1], tmp_path / "served", KERAS_BACKEND="jax"))
    x = np.load(on_jax[0])["x_test"]
    np.testing.assert_allclose(kr.load(tmp_path / "served").predict(x), kr.load(on_jax[1]).predict(x), atol=1e-4)


@pytest.mark.parametrize("setup", ["", RESIDENT], ids=["fed", "resident"])
def test_two_jax_devices_match_one(on_jax, jax_alone, tmp_path, setup):
    arguments = (on_jax[0], tmp_path, json.dumps(SETTINGS))
    assert python(setup + TRAIN, *arguments, XLA_FLAGS=TWO_JAX_DEVICES, **jax_alone) == "2\n"
    np.testing.assert_allclose(weights_of(tmp_path), weights_of(on_jax[1]), atol=2e-3)


def test_two_jax_hosts_match_one(on_jax, jax_alone, tmp_path):
    """In a network namespace with loopback alone, because JAX's collectives choose their own interface."""
    isolated = ["unshare", "--user", "--map-root-user", "--net", "--uts", "sh", "-ec"]
    setup = "ip link set lo up; hostname localhost"
    if not shutil.which("unshare") or subprocess.run([*isolated, setup], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and user namespaces")
    both = f'{setup}; KERAS_DISTRIBUTION_PROCESS_ID=1 "$@" & KERAS_DISTRIBUTION_PROCESS_ID=0 "$@"; wait $!'
    cluster = {"KERAS_DISTRIBUTION_NUM_PROCESSES": "2", "KERAS_DISTRIBUTION_JOB_ADDRESSES": "127.0.0.1:8476"}
    arguments = ("-c", TRAIN, on_jax[0], tmp_path, json.dumps(SETTINGS))
    _, errors = finish(start(*arguments, module=None, prefix=[*isolated, both, "sh"], **cluster, **jax_alone))
    assert errors.count("Epoch 1/2") == 1 and "in 2 host(s)" in errors
    np.testing.assert_allclose(weights_of(tmp_path), weights_of(on_jax[1]), atol=2e-3)


def test_two_tensorflow_devices_match_one_where_batch_norm_is_frozen(tmp_path):
    """Each replica has its own batch statistics, so only frozen batch norm makes the mathematics the same."""
    parent = kr.train(stripes_file(tmp_path / "data.npz"), tmp_path / "parent", **SETTINGS)
    settings = {"weights": str(parent.folder), "epochs": 1, "batch_size": 64, "learning_rate": 0.003, "xla": True}
    one = kr.train("digits", tmp_path / "one", **settings)
    assert python(TWO_TF_DEVICES + TRAIN, "digits", tmp_path / "two", json.dumps(settings)) == "2\n"
    histories = [np.genfromtxt(f / "history.csv", delimiter=",", names=True) for f in (one.folder, tmp_path / "two")]
    for key in "loss", "val_loss":
        np.testing.assert_allclose(histories[1][key], histories[0][key], rtol=2e-3)


def test_two_tensorflow_devices_train_batch_norm_under_xla(tmp_path):
    settings = {**TINY, "epochs": 8, "batch_size": 16, "xla": True}
    assert (
        python(
            TWO_TF_DEVICES + RESIDENT + TRAIN, stripes_file(tmp_path / "d.npz"), tmp_path / "run", json.dumps(settings)
        )
        == "2\n"
    )
    assert kr.evaluate(tmp_path / "run", tmp_path / "d.npz")["top1"] == 1


def test_several_tensorflow_hosts_are_pointed_to_jax(monkeypatch):
    from keras_resnet.runtime.devices import find_devices

    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}}')
    with pytest.raises(kr.UserError, match="KERAS_BACKEND=jax"):
        find_devices.__wrapped__()
