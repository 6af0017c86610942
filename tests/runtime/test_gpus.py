"""What happens around a GPU, with stand-ins for the card."""

import os

import pytest
import tensorflow as tf

import keras_resnet as kr
from keras_resnet import cli
from keras_resnet.runtime import hardware, precision, processes
from tests.helpers import python

without_gpu = pytest.mark.skipif(hardware.has_nvidia_card(), reason="needs a machine without a GPU")


@pytest.fixture
def environment(monkeypatch):
    dropped = {*processes.GROWING_MEMORY, "CUDA_VISIBLE_DEVICES"}
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in dropped})
    return os.environ


@pytest.fixture
def broken_card(environment, monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(hardware, "DEVICE_FILES", tmp_path)


@pytest.mark.parametrize(("verb", "shares"), [("tune", True), ("train", False)])
def test_a_command_with_children_lets_gpu_memory_grow(environment, tmp_path, verb, shares):
    assert cli.main([verb, str(tmp_path / "missing"), "--out", str(tmp_path / "out")]) == 1
    assert (processes.GROWING_MEMORY.items() <= environment.items()) == shares


def test_children_share_the_gpu_and_can_time_on_the_cpu(environment):
    environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "JAX_PLATFORMS": "cuda"}
    child = processes.environment()
    assert [child[name] for name in (*processes.GROWING_MEMORY, "JAX_PLATFORMS")] == ["true", "true", "cuda,cpu"]


def test_tune_turns_on_memory_growth_or_says_that_it_is_too_late(environment, monkeypatch, tmp_path, capsys):
    grown, before = {}, dict(environment)
    monkeypatch.setattr(precision, "find_gpus", lambda: [hardware.Gpu("T4", 7.5, "0")])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["whole", "split"])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda card: card == "split")
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", grown.__setitem__)
    with pytest.raises(kr.UserError, match="There is no"):
        kr.tune(tmp_path / "missing", tmp_path / "out")
    assert (grown, environment, capsys.readouterr().err) == ({"whole": True}, before, "")

    def started(*_):
        raise RuntimeError("Physical devices cannot be modified after being initialized")

    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", started)
    hardware.share_gpu_memory()
    assert "TF_FORCE_GPU_ALLOW_GROWTH=true" in capsys.readouterr().err


@without_gpu
def test_training_stops_with_the_reason_when_a_card_does_not_load(broken_card, tmp_path):
    with pytest.raises(kr.UserError, match=r"libcuda\.so.*`gpu` extra.*CUDA_VISIBLE_DEVICES=-1"):
        kr.train("digits", tmp_path / "run")
    assert precision.builder_precision(None) == "float32"


@without_gpu
@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_the_cpu_can_be_chosen(broken_card, environment, hidden):
    environment["CUDA_VISIBLE_DEVICES"] = hidden
    assert precision.choose_runtime().device == "CPU"


ON_JAX = """
import pathlib, sys, jax, keras, keras_resnet as kr
from keras_resnet.runtime import hardware, precision
from keras_resnet.serving import latency
hardware.DEVICE_FILES, devices = pathlib.Path(sys.argv[1]), jax.local_devices
jax.local_devices = lambda: print(jax.config.jax_pjrt_client_create_options) or devices()
hardware.share_gpu_memory()
jax.local_devices = devices
print(jax.config.jax_pjrt_client_create_options)
try:
    precision.choose_runtime()
except kr.UserError as error:
    print("`jax-gpu` extra" in str(error) and "JAX_PLATFORMS=cpu" in str(error))
jax.config.update("jax_platforms", "cpu")
print(precision.choose_runtime().device)

# The second device stands for the GPU.
jax.config.update("jax_default_device", devices()[1])
model = kr.ResNet([1], width=0.125, input_shape=(8, 8, 1))
latency.median_ms = lambda call: call().device.id
print(model.weights[0].value.device.id, latency.serving_latency_ms(model))
"""


@without_gpu
def test_jax_does_not_preallocate_or_fall_back_and_times_latency_on_the_cpu(broken_card, tmp_path):
    two = "--xla_force_host_platform_device_count=2"
    output = python(ON_JAX, tmp_path, KERAS_BACKEND="jax", JAX_PLATFORMS="", XLA_FLAGS=two)
    assert output.splitlines() == ["{'preallocate': False}", "None", "True", "CPU", "1 0"]
