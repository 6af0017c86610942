"""ResNet-D, ResNeXt, wide and SE ResNets, as tiny networks that timm built and ran for benchmarks/parity.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.config.architecture import NetworkOptions
from keras_resnet.models.pretrained.hub import WEIGHTS_FILE
from keras_resnet.models.pretrained.sources import has_imagenet_weights, imagenet_name
from keras_resnet.serving.session import ServedModel
from tests.helpers import picture, saved
from tests.models.pretrained.test_weights import PIXELS

HERE = Path(__file__).parent
LOGITS = json.loads((HERE / "tiny_outputs.json").read_text())


def repository(folder, kind, named=None):
    folder.mkdir()
    shutil.copy(HERE / f"tiny_{kind}.safetensors", folder / WEIGHTS_FILE)
    (folder / "config.json").write_text(json.dumps({"architecture": named or kind}))
    return folder


@pytest.mark.parametrize("kind", LOGITS)
def test_logits_equal_timms_on_even_and_odd_maps_also_when_folded(kind, tmp_path):
    from keras_resnet.inference.frozen import OUTPUT, freeze

    folder = repository(tmp_path / "weights", kind)
    model = kr.ResNet(weights=folder, input_shape=(None, None, 3), classifier_activation=None)
    for side, expected in LOGITS[kind].items():
        pixels = PIXELS[:, : int(side), : int(side)]
        np.testing.assert_allclose(model(pixels)[0], expected, atol=1e-4)
        np.testing.assert_allclose(
            freeze(model, pixels.shape[1:]).network()(list(pixels))[OUTPUT][0], expected, atol=1e-4
        )


def test_a_network_with_groups_gates_and_shortcut_d_exports(tmp_path):
    folder, photo = repository(tmp_path / "weights", "seresnext26d_32x4d"), saved(picture(256, 256), "PNG")
    (tmp_path / "photo.png").write_bytes(photo)
    served = ServedModel(kr.export(folder, tmp_path / "served"))(image_bytes=[photo])
    np.testing.assert_allclose(served["probabilities"], kr.load(folder).predict(tmp_path / "photo.png"), atol=1e-3)


@pytest.mark.parametrize("named", ["resnetblur50d", "resnetaa50d", "seresnextaa101d_32x8d", "resnetrs50", "resnet50t"])
def test_a_network_that_may_compute_something_else_from_the_same_tensors_is_refused(named, tmp_path):
    with pytest.raises(kr.UserError, match=f"is a {named}"):
        kr.ResNet(weights=repository(tmp_path / "weights", "seresnext26d_32x4d", named))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"depth": 50}, "resnet50.a1_in1k"),
        ({"depth": 50, "shortcut": "B", "dropout": 0.1}, "resnet50.a1_in1k"),
        ({"depth": 50, "shortcut": "D"}, "resnet50d.ra2_in1k"),
        ({"depth": 34, "stem": "deep"}, "resnet34d.ra2_in1k"),
        ({"depth": 50, "groups": 32}, "resnext50_32x4d.a1h_in1k"),
        ({"depth": 50, "group_width": 128}, "wide_resnet50_2.racm_in1k"),
    ],
)
def test_imagenet_means_the_weights_that_fit_the_options(options, name):
    assert has_imagenet_weights(NetworkOptions(**options))
    assert imagenet_name(NetworkOptions(**options)) == f"timm/{name}"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"depth": 50, "shortcut": "A"}, "resnet50.a1_in1k.*shortcut is B, not A"), ({"depth": 20}, "not 20")],
)
def test_options_that_no_imagenet_weights_fit_are_named(options, message):
    assert not has_imagenet_weights(NetworkOptions(**options))
    with pytest.raises(kr.UserError, match=message):
        imagenet_name(NetworkOptions(**options))
