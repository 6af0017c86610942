import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.config.recipe import HEAD
from keras_resnet.config.settings import TrainSettings
from keras_resnet.data.sources import open_data
from keras_resnet.inference import keras_runtime
from keras_resnet.inference.predictor import predict_quickly
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.tasks import Task
from keras_resnet.tasks.base import Defaults
from keras_resnet.training import checkpoint
from keras_resnet.training.history import read_history
from keras_resnet.training.plan import make_job, starting_weights
from tests.helpers import stripes, weights_of


def changed_layers(before, after):
    old, new = open_weights(before).tensors, open_weights(after).tensors
    return {name for name in new if not all(np.array_equal(a, b) for a, b in zip(old[name], new[name], strict=True))}


@pytest.fixture(scope="module")
def head_only(photos, hub, tmp_path_factory):
    hub("timm/resnet50d.ra2_in1k")
    return kr.train(photos, tmp_path_factory.mktemp("head"), size=64)


def test_photos_get_a_head_on_imagenet_features_with_no_flags(head_only, photos):
    run, plan = head_only, head_only.record.settings
    assert (plan.weights, plan.preprocessing.resize) == ("timm/resnet50d.ra2_in1k", "stretch")
    assert run.metrics["test_top1"] > 0.9 and run.load_model().get_layer("features").output.shape[1] == 3584
    assert changed_layers(plan.weights, run) == {"logits"} and len(read_history(run.folder)) == 1
    assert run.metrics["out_of_fold"] and run.metrics["val"]["count"] == 36
    with pytest.raises(kr.UserError, match="fitted on each of these 36"):
        kr.evaluate(run, photos / "Train")


def test_a_run_that_fits_its_head_anew_validates_on_what_only_the_old_head_saw(weak_parent, photos, tmp_path):
    parent = kr.train(photos, tmp_path / "parent", weights=weak_parent, epochs=0)
    child = kr.train(photos, tmp_path / "child", weights=parent, epochs=0)
    assert (parent.metrics["val"]["count"], child.metrics["val"]["count"], len(parent.split["val"])) == (36, 6, 6)


def test_a_validation_split_that_the_user_chose_is_never_fitted_on(digits_run, tmp_path):
    run = kr.train(stripes(), tmp_path, weights=digits_run, val_fraction=0.25)
    assert "out_of_fold" not in run.metrics and run.metrics["val"]["count"] == 24
    assert kr.evaluate(run, stripes())["count"] == 24


def test_a_weak_head_is_followed_by_fine_tuning_unasked(weak_parent, tmp_path):
    run = kr.train("digits", tmp_path, weights=weak_parent, train_images=200)
    assert len(read_history(run.folder)) == 1 + run.record.settings.recipe.epochs


def test_zero_epochs_fit_the_head_alone_however_weak_it_is(weak_parent, tmp_path, capsys):
    command = ["train", "digits", "--out", tmp_path, "--weights", weak_parent.folder, "--train-images", 200]
    assert main([*map(str, command), "--epochs", "0", "--json"]) == 0
    assert 0.3 < json.loads(capsys.readouterr().out)["test_top1"] < 0.9
    assert changed_layers(weak_parent, tmp_path) == {"logits"} and len(read_history(tmp_path)) == 1
    with pytest.raises(kr.UserError, match="epochs was 0 and is now 1"):
        kr.train("digits", tmp_path, weights=weak_parent, train_images=200, epochs=1)


@pytest.mark.parametrize("recipe", [None, "fast", "paper"])
def test_zero_epochs_mean_the_head_under_any_recipe(recipe, hub):
    hub("timm/resnet18.a1_in1k")
    x, y = stripes()
    data, settings = (
        open_data((x, np.c_[y, np.arange(len(y)) % 3 == 0])),
        TrainSettings(epochs=0, recipe=recipe, depth=18),
    )
    plan = make_job(starting_weights(settings, data), data, settings).plan
    assert (plan.model.task, plan.recipe.phases, plan.recipe.steps) == ("multilabel", (HEAD,), 0)
    assert plan.weights == (None if recipe else "timm/resnet18.a1_in1k")


def test_zero_epochs_are_refused_where_there_is_no_ridge_head():
    data = replace(open_data(stripes()), task="detect")
    with pytest.raises(kr.UserError, match=r"--epochs 0, which fits the head alone, is for .* this one finds objects"):
        starting_weights(TrainSettings(epochs=0), data)
    with pytest.raises(kr.UserError, match=r"kr\.fit_head fits the head alone"):
        kr.optimizer("fast", kr.ResNet([1], width=0.25), 10, epochs=0)


def test_a_run_keeps_the_network_that_was_its_default(photos, hub, tmp_path, monkeypatch):
    hub("timm/resnet18.a1_in1k")
    with monkeypatch.context() as patch:
        patch.setattr(Task, "defaults", Defaults(pretrained_network={"depth": 18}))
        first = kr.train(photos, tmp_path, size=32)
    assert kr.train(photos, tmp_path, size=32).record == first.record


TUNING = {"epochs": 3, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def weak_parent(tmp_path_factory):
    return kr.train(stripes(), tmp_path_factory.mktemp("parent"), stages=(1, 1), width=0.125, epochs=1)


@pytest.fixture(scope="module")
def unbroken(weak_parent, tmp_path_factory):
    return kr.train("digits", tmp_path_factory.mktemp("tuned"), weights=weak_parent, **TUNING)


def test_deeper_training_is_kept_when_it_pays_and_batch_norm_stays_frozen(weak_parent, unbroken):
    parent, run = weak_parent, unbroken
    rows = list(csv.DictReader((run.folder / "history.csv").read_text().splitlines()))
    assert run.metrics["val_top1"] > float(rows[0]["val_accuracy"]) + 0.03
    changed = changed_layers(parent, run)
    assert {"stem_conv", "stage2_block1_conv1"} <= changed and not [name for name in changed if "bn" in name]
    assert "out_of_fold" not in run.metrics and run.metrics["val"]["count"] == len(run.split["val"])


def test_deeper_training_is_undone_when_it_harms(digits_run, tmp_path):
    run = kr.train(stripes(), tmp_path / "run", weights=digits_run.folder, epochs=1, learning_rate=3)
    assert changed_layers(digits_run, run) == {"logits"}
    assert (run.folder / "report.html").read_text().count('<tr class="discarded">') == 1


def test_a_stopped_fine_tune_ends_as_an_unbroken_one(weak_parent, unbroken, tmp_path, monkeypatch, capsys):
    save = checkpoint.save

    def save_and_stop(path, model, progress):
        save(path, model, progress)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save", save_and_stop)
        kr.train("digits", tmp_path, weights=weak_parent, **TUNING)
    with safetensors.safe_open(tmp_path / "checkpoints/fine-tuning.safetensors", "np") as file:
        assert {"logits/kernel", "optimizer/logits_kernel_momentum", "optimizer/iteration"} <= set(file.keys())
    resumed = kr.train("digits", tmp_path, weights=weak_parent, **TUNING)
    log, losses = capsys.readouterr().err, [row["val_calibrated_loss"] for row in read_history(tmp_path)]
    assert "Resuming at step" in log and f"val_calibrated_loss ({losses[0]:.4f} to {losses[-1]:.4f})" in log
    np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))


def test_quick_predictions_have_float32s_classes(digits_run, monkeypatch):
    monkeypatch.setattr(keras_runtime, "FOLDING_PAYS", 0)
    loaded, images = kr.load(digits_run), open_data("digits").splits["test"]
    quick, exact = predict_quickly(loaded, images), loaded.predict(images)
    assert (quick.argmax(1) == exact.argmax(1)).all() and 0 < np.abs(quick - exact).max() < 0.05


def test_the_figures_that_decide_on_fine_tuning_are_in_the_log_and_history(weak_parent, tmp_path, capsys):
    run = kr.train("digits", tmp_path, weights=weak_parent, train_images=300, metric="top1", **TUNING)
    history, log, name = read_history(run.folder), capsys.readouterr().err, "val_top1"
    assert all(f"val_calibrated_loss {row['val_calibrated_loss']:.4f}" in log for row in history)
    before, after = (f"{history[row][name]:.4f}" for row in (0, -1))
    assert f"{name} ({before} to {after})" in log and f"{name} {before}" in log and f"{name} {after}" in log


def test_a_few_groups_are_scored_out_of_fold_and_not_by_a_lucky_fine_tune(weak_parent, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 1), np.uint8)
    images = np.concatenate([noise, noise[:, ::-1], noise[:, :, ::-1], noise[:, ::-1, ::-1]])
    run = kr.train((images, np.arange(160) % 2), tmp_path, weights=weak_parent)
    assert len(read_history(run.folder)) == 1 and run.metrics["out_of_fold"]
    assert run.metrics["val"]["count"] == 160 and run.metrics["val_top1"] < 0.7
