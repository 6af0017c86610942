import csv

import numpy as np
import pytest
import safetensors

import keras_resnet as kr
from keras_resnet.data.labels import balancing_weights
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.training import checkpoint
from keras_resnet.training.probe import fit_head
from tests.helpers import classify, stripes, weights_of


def changed_layers(before, after):
    old, new = open_weights(before).tensors, open_weights(after).tensors
    return {name for name in new if not all(np.array_equal(a, b) for a, b in zip(old[name], new[name], strict=True))}


def test_photos_start_from_imagenet_with_no_flags(photos, hub, tmp_path):
    hub("timm/resnet18.a1_in1k")
    run = kr.train(photos, tmp_path / "run", size=64, epochs=1)
    assert (run.record.settings.recipe.name, run.record.weights_licence) == ("finetune", "apache-2.0")
    assert run.metrics["test_top1"] > 0.9 and run.load_model().get_layer("features").output.shape[1] == 256 + 512
    assert not [name for name in changed_layers("timm/resnet18.a1_in1k", run) if "bn" in name]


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


def test_deeper_training_is_undone_when_it_harms(digits_run, tmp_path):
    run = kr.train(stripes(), tmp_path / "run", weights=digits_run.folder, epochs=1, learning_rate=3)
    assert changed_layers(digits_run, run) == {"logits"}


@pytest.mark.parametrize("classes", [2, 3])
def test_the_head_does_not_neglect_a_rare_class(classes):
    def draw(labels, seed):
        return 50 + 7 * (np.random.default_rng(seed).normal(size=(len(labels), 4)) + 1.5 * np.eye(4)[labels])

    labels = np.concatenate([np.zeros(12, int), np.repeat(np.arange(1, classes), 300)])
    recall = {}
    for balanced in True, False:
        targets = np.eye(classes)[labels]
        weights = balancing_weights(targets, targets.sum(0)) if balanced else np.ones(len(labels))
        kernel, bias = fit_head(classify(classes), draw(labels, 0), targets, weights)
        recall[balanced] = ((draw(np.zeros(500, int), 1) @ kernel + bias).argmax(1) == 0).mean()
    assert recall[True] > 0.65 > recall[False]


@pytest.mark.parametrize("phase", ["last stage", "all layers"])
def test_a_stopped_fine_tune_ends_as_an_unbroken_one(weak_parent, unbroken, phase, tmp_path, monkeypatch, capsys):
    save = checkpoint.save

    def save_and_stop(path, model, progress):
        save(path, model, progress)
        if path.stem == phase:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save", save_and_stop)
        kr.train("digits", tmp_path, weights=weak_parent, **TUNING)
    with safetensors.safe_open(tmp_path / f"checkpoints/{phase}.safetensors", "np") as file:
        assert {"logits/kernel", "optimizer/logits_kernel_momentum", "optimizer/iteration"} <= set(file.keys())
    resumed = kr.train("digits", tmp_path, weights=weak_parent, **TUNING)
    assert "Resuming at step" in capsys.readouterr().err
    np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))
