"""What a user's own `fit` says, records and scores is what it did."""

import io
import pickle
import shutil
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import yaml

import keras_resnet as kr
from keras_resnet.config.sketch import Sketch
from keras_resnet.data.sources import open_data
from keras_resnet.data.targets import Labels, as_targets
from keras_resnet.inference.fitted import _sketched
from keras_resnet.models.introspection import classifier_record
from keras_resnet.models.losses import MaskedBinaryCrossentropy
from tests.helpers import TINY, picture, stripes, write_photos

SPARSE = "sparse_categorical_crossentropy"


def fitted(model, *data, loss=SPARSE, **options):
    model.compile("adam", loss)
    model.fit(*data, verbose=0, **options)
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("unsplit"), 14)


@pytest.fixture(scope="module")
def data(folder):
    return kr.dataset(folder, size=16, batch_size=10, seed=3, val_fraction=0.25)


@pytest.fixture(scope="module")
def several():
    x, y = stripes()
    return kr.dataset((x, np.c_[y, np.arange(len(y)) % 3 == 0]))


def check_callbacks(folder, order, good):
    """Another callback ends the fit with weights that are better or worse than those of the last epoch."""
    data = kr.dataset(stripes(200), batch_size=50)
    model = kr.ResNet([1], width=0.5, weights=None, class_names=data.class_names, frozen_batch_norm=True)
    random = model.get_weights()
    kr.fit_head(model, data)
    start, end = (random, model.get_weights()) if good else (model.get_weights(), random)
    model.set_weights(start)
    stopping = keras.callbacks.EarlyStopping(restore_best_weights=True)
    restore = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(stopping, "best_weights", end))
    tuning, report = kr.FineTuning(data), kr.Report(folder, data)
    callbacks = [*map({"s": stopping, "t": tuning, "r": report}.get, order), restore]
    model.compile(keras.optimizers.SGD(0.0), SPARSE, metrics=["accuracy"])
    model.fit(data.train, validation_data=data.val, callbacks=callbacks, verbose=0)
    loss, accuracy = model.evaluate(data.val, verbose=0)
    assert tuning.kept is good and all(map(np.array_equal, start, model.get_weights())) is not good
    assert accuracy > 0.9 and report.metrics["val"]["loss"] == pytest.approx(loss, abs=1e-4)
    assert ("were discarded" in (report.folder / "report.html").read_text()) is not good


@pytest.mark.parametrize(("order", "good"), [("tsr", False), ("rts", True), ("srt", False)])
def test_what_is_said_is_what_the_model_ends_with(order, good, tmp_path, capsys):
    check_callbacks(tmp_path, order, good)
    said = capsys.readouterr().err
    assert said.count("Fine-tuning") == 1 and ("discarded" in said) is not good


def test_copied_names_bring_their_task(several):
    assert several.task == kr.dataset(stripes(), task="multilabel").task == "multilabel"
    assert kr.dataset(stripes()).task == "classify"
    names = several.class_names
    for copy in list(names), tuple(names), sorted(names), names[:], names.copy():
        assert kr.ResNet(class_names=copy, **TINY).layers[-1].activation is keras.activations.sigmoid
    assert b"keras_resnet" not in pickle.dumps(list(names))
    assert yaml.safe_dump(list(names)) == yaml.dump(list(names)) == yaml.dump(list(map(str, names)))
    with pytest.raises(kr.UserError, match="another order"):
        kr.ResNet(class_names=sorted(names, reverse=True), **TINY)


def test_a_fit_that_cannot_come_out_right_stops(several, data):
    softmax = kr.ResNet(input_shape=several.input_shape, classes=len(several.class_names), **TINY)
    for batches in (several.train,), several.train[0]:
        with pytest.raises(kr.UserError, match="need a sigmoid"):
            fitted(softmax, *batches, loss="binary_crossentropy")
    turned = kr.ResNet(input_shape=data.input_shape, class_names=list(map(str, data.class_names))[::-1], **TINY)
    with pytest.raises(kr.UserError, match="another order"):
        fitted(turned, data.train)


def test_a_retrained_head_has_the_new_classes(photo_run, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    for number, old in enumerate(sorted(other.iterdir())):
        old.rename(other / "zyx"[number])
    for batches in (
        kr.dataset(other, size=72, batch_size=30).train,
        keras.utils.image_dataset_from_directory(other, image_size=(72, 72), verbose=False),
    ):
        model = fitted(keras.saving.load_model(photo_run.folder / "model.keras"), batches)
        assert kr.load(model).class_names == ["x", "y", "z"]


@pytest.mark.parametrize("shift", [0, 1])
def test_bare_labels_keep_the_old_names_only_if_they_are_those_classes(photo_run, folder, shift):
    x, y = kr.dataset(folder, size=72, batch_size=30).train[0]
    model = fitted(kr.ResNet(weights=photo_run, classes=3), x, (y + shift) % 3)
    assert classifier_record(model).class_names == (("0", "1", "2") if shift else photo_run.class_names)
    named = fitted(kr.ResNet(input_shape=(72, 72, 3), class_names=["p", "q", "r"], **TINY), x, y)
    assert classifier_record(named).class_names == ("p", "q", "r")


@pytest.mark.parametrize("own_head", [False, True])
def test_trainable_releases_the_network_after_fit_head(data, backbone_run, own_head):
    model = kr.ResNet(weights=backbone_run, class_names=data.class_names)
    if own_head:
        base = kr.ResNet(weights=backbone_run, include_top=False, pooling="avg")
        model = keras.Sequential([keras.Input(data.input_shape), base, keras.layers.Dense(3)])
    kernels = sum(weight.name == "kernel" for weight in model.weights)
    for freeze in lambda: kr.fit_head(model, data), lambda: kr.freeze(model, 2):
        freeze()
        assert sum(weight.name == "kernel" for weight in model.trainable_weights) < kernels
        model.trainable = True
        assert sum(weight.name == "kernel" for weight in model.trainable_weights) == kernels


def test_unknown_keywords_are_refused(photo_run, folder, tmp_path):
    with pytest.raises(TypeError, match="label"):
        kr.load(photo_run).predict(folder, label=True)
    for call in (
        lambda **typo: kr.evaluate(photo_run, folder, **typo),
        lambda **typo: kr.compare([photo_run, photo_run], folder, **typo),
        lambda **typo: kr.train(folder, tmp_path, **typo),
        lambda **typo: kr.tune(folder, tmp_path, **typo),
        lambda **typo: kr.prune(photo_run, tmp_path, **typo),
        lambda **typo: kr.dataset(folder, **typo),
        lambda **typo: kr.ResNetHyperModel((8, 8, 1), 2, **typo),
        lambda **typo: kr.Detector(class_names=["a"], input_shape=(64, 64, 3), **typo),
        kr.Backbone,
        kr.ResNet18,
    ):
        with pytest.raises(kr.UserError, match="Unknown setting 'typo'"):
            call(typo=1)


def check_held_out(folder, data):
    model = fitted(kr.ResNet(input_shape=data.input_shape, classes=3, **TINY), data.train)
    whole, val = kr.evaluate(model, folder), kr.evaluate(model, data.val)
    assert (whole["count"], whole["trained_on"]) == (data.counts["val"], 0)
    assert whole["fitted_left_out"] == data.counts["train"] and whole["loss"] == pytest.approx(val["loss"])
    assert kr.evaluate(model, data.train)["trained_on"] == data.counts["train"]
    return model


def test_the_folder_that_a_model_was_fitted_on_is_scored_on_the_rest(folder, data, tmp_path):
    check_held_out(folder, data).save(tmp_path / "own.keras")
    config = zipfile.ZipFile(io.BytesIO((tmp_path / "own.keras").read_bytes())).read("config.json").decode()
    assert not any(word in config for word in (folder.name, ".jpg", *data.originals.splits["train"].digests))

    changed = shutil.copytree(folder, tmp_path / "changed")
    for name in data.files["train"][:3]:
        (changed / name).unlink()
    for name in data.files["train"][3:]:
        (changed / name).rename((changed / name).with_stem(f"renamed{(changed / name).stem}"))
    for seed in range(10):
        picture(seed=seed).save(changed / f"green/new{seed}.jpg")
    export = kr.export(tmp_path / "own.keras", tmp_path / "export", format="onnx")
    for model in tmp_path / "own.keras", export:
        assert data.counts["val"] < kr.evaluate(model, changed)["count"] <= data.counts["val"] + 10
    for name in data.files["val"]:
        (changed / name).unlink()
    for file in changed.glob("*/new*"):
        file.unlink()
    with pytest.raises(kr.UserError, match="fitted on each of these"):
        kr.evaluate(export, changed)
    other = kr.evaluate(export, write_photos(tmp_path / "other", 5, seed=9))
    assert (other["count"], other["trained_on"]) == (15, None)


def test_copies_among_the_scored_images_count_as_one_group(photo_run, tmp_path):
    write_photos(tmp_path, 3, seed=7)
    shutil.copy(tmp_path / "green/0.jpg", tmp_path / "green/again.jpg")
    result = kr.evaluate(photo_run.load_model(), tmp_path)
    assert (result["count"], result["groups"]) == (10, 9)


def test_a_runs_model_is_scored_on_what_it_was_not_fitted_on(photo_run, photos, tmp_path):
    file = shutil.copy(photo_run.folder / "model.keras", tmp_path / "handed-on.keras")
    result = kr.compare([photo_run, file], photos / "Train")
    assert result["count"] == len(photo_run.split["val"]) and [row["trained_on"] for row in result["models"]] == [0, 0]
    assert kr.evaluate(file, photos / "Train")["loss"] == pytest.approx(photo_run.metrics["val"]["loss"], abs=0.02)


def test_a_head_that_was_fitted_on_every_photo_gives_its_out_of_fold_scores(backbone_run, folder, tmp_path):
    run = kr.train(folder, tmp_path / "run", weights=backbone_run, size=32)
    result = kr.evaluate(run, folder)
    assert result["out_of_fold"] and result["loss"] == run.metrics["val"]["loss"]
    with pytest.raises(kr.UserError, match="fitted on each of these 42"):
        kr.evaluate(run.load_model(), folder)
    data = kr.dataset(folder, size=32, batch_size=10)
    model = kr.ResNet(weights=run, class_names=data.class_names)
    kr.fit_head(model, data)
    assert kr.evaluate(model, folder)["count"] == data.counts["val"]


def test_keras_never_trains_on_an_unsure_label():
    x, y = stripes()
    read = open_data((x, np.c_[y, np.arange(len(y)) % 3 == 0]))
    split = read.splits["train"]
    rows = [Labels(set(row) - {1}, (1,)) if n % 4 == 0 else row for n, row in enumerate(split.labels)]
    unsure = SimpleNamespace(originals=read.with_splits(train=replace(split, labels=as_targets(rows))))
    plain, masked = (kr.dataset(unsure, label_mode=mode, batch_size=8) for mode in ("int", "masked"))
    assert (sum(plain.counts.values()), sum(masked.counts.values())) == (72, 96)
    for data, least in (plain, 0), (masked, -1):
        assert min(labels.min() for part in (data.train, data.val) for _, labels in part) == least
        assert len(data.files["val"]) == sum(len(labels) for _, labels in data.val)
    model = kr.ResNet(class_names=masked.class_names, **TINY)
    with pytest.raises(kr.UserError, match="MaskedBinaryCrossentropy"):
        fitted(model, masked.train, loss="binary_crossentropy")
    fitted(model, masked.train, loss=MaskedBinaryCrossentropy())


def test_files_that_keras_listed_are_known_too(folder):
    options = {"image_size": (16, 16), "validation_split": 0.25, "subset": "both", "seed": 1, "verbose": False}
    train, val = keras.utils.image_dataset_from_directory(folder, **options)
    model = kr.ResNet(input_shape=(16, 16, 3), classes=3, **TINY)
    fitted(model, train.cache().prefetch(1), validation_data=val.prefetch(1))
    assert kr.evaluate(model, folder)["count"] == len(val.file_paths)


def test_a_sketch_finds_a_folder_but_cannot_show_one_image():
    train, val, new = (np.array([f"{part}{n}" for n in range(4000)], object) for part in "tvn")
    sketch = Sketch.of_images(train, val[:700])
    assert 0.12 < np.mean([match for match, _ in sketch.matches(new)]) < 0.25
    assert _sketched([sketch], np.r_[train, val[:700]]).tolist() == [True] * 4000 + [False] * 700
    assert _sketched([sketch], np.r_[train[:400], new])[:400].all()
    assert _sketched([sketch], new) is None and _sketched([sketch], train[:1]) is None
