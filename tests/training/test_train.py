import functools
import json
import shutil

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import keras_resnet as kr
from keras_resnet.config.recipe import resolve_recipe
from keras_resnet.config.settings import TrainSettings
from keras_resnet.data import augmentation
from keras_resnet.files import locked
from keras_resnet.inference.fitted import run_data
from keras_resnet.runtime.hardware import find_gpus
from keras_resnet.training import checkpoint, steps
from keras_resnet.training.history import read_history
from keras_resnet.training.trainer import Monitor
from tests.helpers import COLOURS, TINY, stripes

QUICK = {**TINY, "epochs": 8, "batch_size": 16}


def test_a_run_learns_and_keeps_its_record(digits_run):
    record = json.loads((digits_run.folder / "run.json").read_text())
    assert record["metrics"]["test_top1"] > 0.93
    assert (record["format_version"], record["settings"]["recipe"]["flip"]) == (4, False)
    assert {"keras", "tensorflow"} <= record["versions"].keys()
    history = read_history(digits_run.folder)
    assert [row["epoch"] for row in history] == [1, 2, 3, 4, 5]
    assert history[-1]["val_accuracy"] == record["metrics"]["val_top1"]
    (events,) = (digits_run.folder / "logs").iterdir()
    logged = [
        v.tensor.float_val[0] for e in EventFileLoader(str(events)).Load() for v in e.summary.value if v.tag == "loss"
    ]
    assert logged == pytest.approx([row["loss"] for row in history])
    assert (digits_run.folder / "curves.png").stat().st_size > 5000


def test_the_same_call_changes_nothing_and_another_is_refused(digits_run, tmp_path):
    folder = shutil.copytree(digits_run.folder, tmp_path / "run")
    before = (folder / "model.keras").read_bytes()
    same = {"stages": (2, 2), "width": 0.75, "epochs": 5, "batch_size": 60}
    assert kr.train("digits", folder, **same).metrics == digits_run.metrics
    with pytest.raises(kr.UserError, match="shortcut was B and is now C"):
        kr.train("digits", folder, shortcut="C", **same)
    with pytest.raises(kr.UserError, match="other data"):
        kr.train(stripes(), folder, **same)
    with locked(folder), pytest.raises(kr.UserError, match="Another job"):
        kr.train("digits", folder, **same)
    assert (folder / "model.keras").read_bytes() == before


def test_copies_of_scored_images_are_neither_trained_on_nor_validated_on(tmp_path):
    (x, y), (x_test, y_test) = stripes(40), stripes(10, seed=1)
    x[:4] = x_test[:4]
    data = {"x_train": x, "y_train": y, "x_val": x_test, "y_val": y_test, "x_test": x_test, "y_test": y_test}
    run = kr.train(data, tmp_path / "run", **TINY, epochs=1)
    assert (run.record.data.counts, run.record.data.copies) == ({"train": 30, "val": 6, "test": 10}, ())
    assert run.record.data.left_out["x_train[3]"] == "a copy of x_test[3] (test)"
    found = run_data(run, data).splits
    assert {*found["train"].names, *found["val"].names} == {f"x_train[{row}]" for row in range(4, 40)}


@pytest.mark.parametrize(
    ("images", "devices", "gpu", "batch"),
    [
        (50_000, 1, False, 64),
        (50_000, 3, False, 63),
        (50_000, 1, True, 512),
        (10**6, 6, True, 3072),
        (1200, 6, True, 60),
    ],
)
def test_the_default_batch_fits_the_devices(images, devices, gpu, batch):
    settings, found = TrainSettings(depth=20), {"images": images, "devices": devices, "gpu": gpu}
    assert resolve_recipe("fast", settings, settings.architecture(), side=32, flip=True, **found).batch_size == batch
    assert (
        resolve_recipe("paper", settings, settings.architecture(), side=32, flip=True, **found).batch_size % devices
        == 0
    )


def test_several_steps_run_between_two_waits_and_statistics_use_the_compiled_step(tmp_path, monkeypatch):
    executions, fit_steps = [], steps.fit_steps
    on_end = Monitor.on_train_batch_end
    monkeypatch.setattr(
        Monitor, "on_train_batch_end", lambda self, *a, **k: (executions.append(self.running), on_end(self, *a, **k))
    )
    monkeypatch.setattr("keras_resnet.training.trainer.EXECUTION_SECONDS", 60)
    policies = []
    monkeypatch.setattr(
        steps,
        "fit_steps",
        lambda model, *a: (policies.append(model.get_layer("stem_conv").compute_dtype), fit_steps(model, *a)),
    )
    kr.train(stripes(80), tmp_path, epochs=3, batch_size=8, val_fraction=0, precision="mixed_bfloat16", **TINY)
    assert (executions[0], executions[-2:], sum(executions), policies) == (1, [10, 10], 30, ["bfloat16"] * 2)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(kr.UserError, match="already holds other files"):
        kr.train("digits", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_diverged_run_stops_and_is_never_exported(tmp_path):
    with pytest.raises(kr.UserError, match="diverged"):
        kr.train(stripes(), tmp_path / "run", recipe="paper", learning_rate=1e30, **QUICK)
    with pytest.raises(kr.UserError, match="failed"):
        kr.export(tmp_path / "run", tmp_path / "served")
    assert not (tmp_path / "run/model.keras").exists() and not (tmp_path / "served").exists()


@pytest.mark.parametrize(("precision", "xla"), [("mixed_bfloat16", False), ("mixed_float16", True)])
def test_mixed_precision_and_small_steps_end_in_a_good_float32_model(tmp_path, precision, xla):
    settings = QUICK | {"stages": "1", "small_steps": 0 if xla else 0.3}
    run = kr.train(stripes(), tmp_path / "run", precision=precision, xla=xla, **settings)
    assert (run.record.runtime.precision, run.record.runtime.xla, run.metrics["val_top1"]) == (precision, xla, 1)
    (x, y), model = stripes(10, seed=5), run.load_model()
    assert {layer.compute_dtype for layer in model.layers} == {"float32"} and (np.argmax(model(x), 1) == y).all()


def test_weight_averaging_saves_the_average_with_statistics_of_its_own(tmp_path, monkeypatch):
    kernels, save = [], checkpoint.save

    def record_and_save(path, model, progress):
        kernels.append(model.get_layer("stem_conv").get_weights()[0])
        save(path, model, progress)

    monkeypatch.setattr(checkpoint, "save", record_and_save)
    x, y = stripes(8)
    settings = {"epochs": 100, "val_fraction": 0, "flip": False, "checkpoint_seconds": 0, "precision": "float32"}
    monkeypatch.setattr(augmentation, "shift", lambda images, *_: images)
    model = kr.train((x, y), tmp_path, stages="1", width=0.25, weight_averaging=0.98, **settings).load_model()
    average = functools.reduce(lambda mean, kernel: 0.98 * mean + 0.02 * kernel, kernels)
    np.testing.assert_allclose(model.get_layer("stem_conv").kernel, average, atol=1e-4)
    np.testing.assert_allclose(model(x), model(x, training=True), atol=1e-4)


def test_a_short_run_keeps_the_statistics_of_its_final_weights(tmp_path):
    x, y = stripes(40)
    data = {"x_train": x, "y_train": y}
    run = kr.train(data, tmp_path / "run", **TINY, epochs=3, val_fraction=0, flip=False, precision="float32")
    model = keras.saving.load_model(run.folder / "model.keras")
    # One batch holds every image, so its own statistics are the right ones.
    np.testing.assert_allclose(model(x), model(x, training=True), atol=1e-4)
    assert {layer.momentum for layer in model.layers if hasattr(layer, "momentum")} == {0.9}


def test_photos_train_from_scratch_and_names_stay_text_in_the_report(photo_run):
    assert (photo_run.class_names, photo_run.metrics["test_top1"]) == (tuple(sorted(COLOURS)), 1)
    split = json.loads((photo_run.folder / "split.json").read_text())
    assert (len(split["train"]), len(split["val"])) == (30, 6) and not set(split["train"]) & set(split["val"])
    page = (photo_run.folder / "report.html").read_text()
    assert "=red &amp; &lt;b&gt;" in page and "=red & <b>" not in page
    assert "http" not in page.replace("http-equiv", "").split("base64")[0]


@pytest.mark.skipif(not find_gpus(), reason="needs a GPU")
def test_a_gpu_gets_mixed_precision_and_xla_by_default(tmp_path):
    run = kr.train("digits", tmp_path / "run", epochs=10)
    assert run.record.runtime.precision.startswith("mixed") and run.record.runtime.xla
    assert run.metrics["test_top1"] > 0.97


@pytest.mark.skipif(not find_gpus(), reason="needs a GPU")
def test_a_users_own_fit_on_a_gpu_is_mixed_and_compiled():
    model = kr.ResNet(8, input_shape=(8, 8, 1), classes=2)
    model.compile("adam", "sparse_categorical_crossentropy")
    losses = model.fit(*stripes(256), epochs=4, verbose=0).history["loss"]
    assert model.jit_compile and model.get_layer("stem_conv").compute_dtype != "float32" and losses[-1] < losses[0] / 2
