import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from sklearn.datasets import load_sample_image

import keras_resnet as kr
from examples.classify_boxes import classify_boxes
from keras_resnet.models.pretrained.hub import REVISIONS
from keras_resnet.serving.session import ServedModel
from tests.helpers import logits_of, model_of, saved

RESNET18, RESNET50D = "timm/resnet18.a1_in1k", "timm/resnet50d.ra2_in1k"
# Written by benchmarks/parity.py from timm and transformers, for the same pixels.
PEERS = json.loads((Path(__file__).parent / "peer_outputs.json").read_text())
PIXELS = np.random.RandomState(0).randint(0, 256, (1, 7, 7, 3)).repeat(32, 1).repeat(32, 2)


@pytest.fixture
def local_file(hub, tmp_path):
    hub(RESNET18)
    cached = huggingface_hub.try_to_load_from_cache(RESNET18, "model.safetensors", revision=REVISIONS[RESNET18])
    return shutil.copy(cached, tmp_path / "w.safetensors")


@pytest.mark.parametrize("name", PEERS)
def test_logits_equal_the_peers(hub, name):
    weights = hub(name)
    logits = np.asarray(logits_of(model_of(weights))(PIXELS))[0]
    np.testing.assert_allclose(logits[::100], PEERS[name]["logits"], atol=1e-3)
    licence = "bsd-3-clause" if name.endswith("tv_in1k") else "apache-2.0"
    assert (weights.record.class_names[1], weights.record.licence) == ("goldfish, Carassius auratus", licence)


@pytest.mark.parametrize(
    ("name", "options", "stride"),
    [(RESNET18, {"depth": 18}, 32), (RESNET18, {"depth": 18}, 8), (RESNET50D, {"depth": 50, "shortcut": "D"}, 16)],
)
def test_stage_outputs_equal_timms(hub, name, options, stride):
    hub(name)
    backbone = kr.Backbone(**options, weights="imagenet", output_stride=stride)
    found = [np.asarray(stage)[0, 3, 2, :8] for stage in backbone(PIXELS, training=True).values()]
    np.testing.assert_allclose(found, PEERS[name][f"stages at {stride}"], atol=1e-3)


def test_a_local_file_grey_input_and_a_new_head(local_file):
    grey = PIXELS[..., :1]
    colour = kr.ResNet18(weights="imagenet", include_top=False, pooling="avg")(grey.repeat(3, -1))
    model = kr.ResNet18(weights=local_file, input_shape=(224, 224, 1), classes=5, classifier_activation=None)
    np.testing.assert_allclose(model(grey), model.get_layer("logits")(colour), atol=1e-4)
    assert model.output_shape == (None, 5)


@pytest.mark.parametrize(
    ("depth", "options", "message"),
    [
        (34, {}, "depth is 18, not 34"),
        (18, {"shortcut": "A"}, "shortcut is B, not A"),
        (18, {"version": "v2"}, "version"),
    ],
)
def test_a_mismatch_is_named(local_file, depth, options, message):
    with pytest.raises(kr.UserError, match=message):
        kr.ResNet(depth, weights=local_file, **options)


def test_a_partial_foreign_or_pickled_file_is_never_loaded(local_file):
    tensors = safetensors.numpy.load_file(local_file)
    for changed, message in [
        ({key: value for key, value in tensors.items() if key != "layer2.1.bn1.bias"}, "stage2_block2_bn1"),
        ({**tensors, "layer1.0.se.conv.weight": np.zeros(1)}, "layer1.0.se.conv.weight"),
        ({**tensors, "layer1.0.se.fc1.weight": np.zeros(1)}, "stage1_block1_se_reduce"),
    ]:
        safetensors.numpy.save_file(changed, local_file)
        with pytest.raises(kr.UserError, match=message):
            kr.ResNet18(weights=local_file)
    local_file.write_bytes(b"\x80\x04pickled")
    with pytest.raises(kr.UserError, match="not a safetensors file"):
        kr.ResNet18(weights=local_file)


def test_offline_the_cache_serves_or_the_message_says_what_to_fetch(hub, monkeypatch, tmp_path):
    hub(RESNET18)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert kr.load(RESNET18).class_names[0] == "tench, Tinca tinca"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(kr.UserError, match=f"hf download {RESNET18}"):
        kr.ResNet18(weights="imagenet")


def test_the_example_gives_each_box_the_class_of_its_content(hub):
    hub(RESNET18)
    temple, flower = load_sample_image("china.jpg")[60:380, 40:360], load_sample_image("flower.jpg")[60:380, 150:470]
    found = classify_boxes(np.hstack([temple, flower]), [(0, 0, 320, 320), (320, 0, 640, 320)])
    classifier = kr.load(RESNET18)
    for (name, _), alone in zip(found, classifier.predict([temple, flower]), strict=True):
        assert name in [classifier.class_names[index] for index in np.argsort(-alone)[:3]]
    assert found[0][0] != found[1][0]


def test_exported_pretrained_weights_agree_on_a_real_photo(hub, tmp_path):
    hub(RESNET18)
    photo = saved(Image.fromarray(load_sample_image("flower.jpg")), "JPEG", quality=95)
    (tmp_path / "flower.jpg").write_bytes(photo)
    served, classifier = ServedModel(kr.export(RESNET18, tmp_path / "served"))(image_bytes=[photo]), kr.load(RESNET18)
    (expected,) = classifier.predict(tmp_path / "flower.jpg")
    np.testing.assert_allclose(served["probabilities"][0], expected, atol=0.02)
    assert served["labels"][0, 0].decode() in [classifier.class_names[index] for index in np.argsort(-expected)[:3]]
