import errno
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, wrappers_pb2
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.inference.runtimes import versions
from keras_resnet.serving import deploy, writers
from keras_resnet.serving.deploy import publish
from tests.helpers import ROOT, start, wait_until


def test_a_killed_export_leaves_no_version_and_the_next_is_whole(digits_run, tmp_path, capsys, fresh_process):
    base = tmp_path / "saved_models" / "digits"
    killed = start("export", digits_run.folder, base)
    wait_until(lambda: list(base.glob("*/assets.extra")), killed)
    killed.kill()
    killed.communicate()
    assert not versions(base)
    assert main(["export", str(digits_run.folder), str(base)]) == 0
    assert [path.name for path in base.iterdir() if path.is_dir()] == ["1"]
    printed = capsys.readouterr().out
    assert "docker compose" in printed and "127.0.0.1:8501/v1/models/digits:predict" in printed
    (entry,) = text_format.Parse(
        (base.parent / "models.config").read_text(), ModelServerConfig()
    ).model_config_list.config
    assert (entry.name, entry.base_path) == ("digits", "/models/digits")


def test_racing_exports_take_turns(tmp_path):
    def write(folder):
        assert not list(folder.iterdir())
        (folder / "saved_model.pb").write_text("whole")
        time.sleep(0.1)

    with ThreadPoolExecutor(3) as pool:
        published = list(pool.map(lambda _: publish(tmp_path, write), range(3)))
    assert sorted(published) == sorted(versions(tmp_path).values()) == [tmp_path / name for name in "123"]
    assert all((folder / "saved_model.pb").read_text() == "whole" for folder in published)


def test_a_full_disk_leaves_nothing_and_no_number_is_used_twice(tmp_path):
    def fill_the_disk(folder):
        (folder / "saved_model.pb").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "7").mkdir()
    shutil.rmtree(publish(tmp_path, lambda folder: None))
    with pytest.raises(OSError, match="No space"):
        publish(tmp_path, fill_the_disk)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["7"]
    assert publish(tmp_path, lambda folder: None).name == "9"


def test_an_export_that_answers_differently_is_not_published(digits_run, tmp_path, monkeypatch):
    freeze = writers.freeze
    monkeypatch.setattr(writers, "freeze", lambda model, shape: freeze(lambda x, training: model(x)[:, ::-1], shape))
    with pytest.raises(kr.UserError, match="differs from the trained model"):
        kr.export(digits_run, tmp_path / "digits")
    assert not versions(tmp_path / "digits")


def test_mistakes_are_named(digits_run, tmp_path):
    with pytest.raises(kr.UserError, match="10 classes, but 2"):
        kr.export(digits_run, tmp_path / "a", class_names=["a", "b"])
    with pytest.raises(kr.UserError, match="not a folder of versions"):
        kr.export(digits_run, digits_run.folder)
    broken = kr.ResNet(8)
    broken.weights[0].assign(broken.weights[0] * np.nan)
    with pytest.raises(kr.UserError, match="not finite"):
        kr.export(broken, tmp_path / "b")


@pytest.mark.parametrize("ending", ["}\n# closed with a }\n", "}"])
def test_the_users_config_entries_and_comments_stay(ending):
    mine = '# pinned\nmodel_config_list {\n config { name: "old" model_version_policy { specific { versions: 3 } } }\n'
    text = deploy.with_model(mine + ending, 'new "one" } å', None)
    assert text.startswith(mine) and text.endswith(ending)
    assert [entry.name for entry in text_format.Parse(text, ModelServerConfig()).model_config_list.config] == [
        "old",
        'new "one" } å',
    ]
    assert deploy.with_model(text, "old", None) == text


def test_a_deleted_model_is_unlisted_so_that_the_others_load(tmp_path):
    def listed():
        config = text_format.Parse((tmp_path / "models.config").read_text(), ModelServerConfig())
        return [entry.name for entry in config.model_config_list.config]

    (tmp_path / "mounted").mkdir()
    (tmp_path / "models.config").write_text(
        'model_config_list { # my config {\n config { name: "far" base_path: "gs://far" }'
        ' config { name: "pinned }" base_path: "/models/p" model_version_policy { specific { versions: 3 } } },'
        f' config: < name: "host" base_path: "{tmp_path}/host" >'
        ' config { name: "mount" base_path: "/models/mounted" }}'
    )
    for name in "gone", "emptied", "kept":
        deploy.register(publish(tmp_path / name, lambda folder: None).parent)
    shutil.rmtree(tmp_path / "gone")
    shutil.rmtree(tmp_path / "emptied/1")
    deploy.register(tmp_path / "kept")
    assert listed() == ["far", "mount", "kept"]
    assert all(each in (tmp_path / "models.config").read_text() for each in ("# my config", "versions: 3"))
    deploy.register(publish(tmp_path / "gone", lambda folder: None).parent)
    assert listed() == ["far", "mount", "kept", "gone"]


@pytest.fixture(scope="module")
def batching_parameters():
    """The server's BatchingParameters message, which tensorflow-serving-api leaves out."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="batching.proto", syntax="proto3", dependency=[wrappers_pb2.DESCRIPTOR.name]
    )
    fields = file.message_type.add(name="BatchingParameters").field
    for number, name in enumerate(
        ["max_batch_size", "batch_timeout_micros", "max_enqueued_batches", "num_batch_threads"], 1
    ):
        fields.add(name=name, number=number, type=field.TYPE_MESSAGE, type_name=".google.protobuf.Int64Value")
    for name, number, kind in ("enable_large_batch_splitting", 8, "Bool"), ("max_execution_batch_size", 9, "Int64"):
        fields.add(name=name, number=number, type=field.TYPE_MESSAGE, type_name=f".google.protobuf.{kind}Value")
    fields.add(name="pad_variable_length_inputs", number=7, type=field.TYPE_BOOL)
    descriptor_pool.Default().Add(file)
    return message_factory.GetMessageClass(descriptor_pool.Default().FindMessageTypeByName("BatchingParameters"))


def test_the_server_files(batching_parameters):
    root = ROOT / "keras_resnet/serving/deployment"
    assert text_format.Parse((root / "models.config").read_text(), ModelServerConfig()).HasField("model_config_list")
    batching = text_format.Parse((root / "batching.config").read_text(), batching_parameters())
    assert batching.enable_large_batch_splitting.value and not batching.pad_variable_length_inputs
    # The server refuses a request that is larger than max_batch_size, or than its queue.
    executed = batching.max_execution_batch_size.value
    assert 1 < executed < 1000 < batching.max_batch_size.value <= executed * batching.max_enqueued_batches.value
    service = yaml.safe_load((root / "compose.yaml").read_text())["services"]["serving"]
    assert service["image"] == f"tensorflow/serving:{deploy.OLDEST_SERVER}"
    assert service["ports"] == ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    batched = yaml.safe_load((root / "compose.batching.yaml").read_text())["services"]["serving"]
    assert deploy.REST_TIMEOUT in service["command"]
    # An override replaces the whole command.
    assert {"--enable_batching=true", *service["command"]} <= set(batched["command"])


def test_the_printed_docker_command_lifts_the_servers_time_limit(tmp_path):
    assert deploy.instructions(tmp_path / "model")[1].endswith(f"serving:2.20.0 {deploy.REST_TIMEOUT}")
