import keras
import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.config.model import ClassNames, ModelInterface
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.models import network
from keras_resnet.models.backbone import Stages, layers_by_name
from keras_resnet.runtime import precision
from keras_resnet.runtime.hardware import Gpu
from tests.helpers import python, randomise, stripes

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)


def test_a_users_own_fit_learns():
    keras.utils.set_random_seed(0)
    model = kr.ResNet([1], width=0.125, input_shape=(8, 8, 1), classes=2)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(*stripes(640), batch_size=16, verbose=0)
    assert type(model).__name__ == "Functional"
    assert model.evaluate(*stripes(40, seed=1), verbose=0)[1] == 1


def test_the_arguments_of_keras_applications():
    pooled = kr.ResNet18(include_top=False, pooling="max", width=0.125, name="mine")
    assert (pooled.name, pooled.input_shape, pooled(PIXELS).shape) == ("mine", (None, None, None, 3), (3, 64))
    inputs = keras.Input((40, 40, 3))
    cropped = kr.ResNet(8, input_tensor=keras.layers.CenterCrop(32, 32)(inputs), classes=3)
    np.testing.assert_allclose(np.sum(cropped(np.ones((2, 40, 40, 3))), 1), 1, rtol=1e-5)
    with pytest.raises(kr.UserError, match="height, width"):
        kr.ResNet(20, input_shape=(3, 32, 32))


def test_mixed_precision_leaves_the_globals_alone_and_keeps_a_float32_head():
    model = kr.ResNet(8, precision="mixed_float16")
    assert keras.config.dtype_policy().name == "float32"
    assert (model.get_layer("stem_conv").compute_dtype, model.output.dtype) == ("float16", "float32")
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)


def test_float16_backbones_and_parts_scale_their_loss():
    settings = {"width": 0.125, "precision": "mixed_float16"}
    for model in kr.Backbone(8, **settings), *kr.detection_split(kr.ResNet(8, **settings)):
        model.compile("sgd")
        assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)


def test_on_a_t4_a_users_own_model_gets_no_float16_layers(monkeypatch):
    monkeypatch.setattr(precision, "find_gpus", lambda: [Gpu("T4", 7.5, "0")])
    for model in kr.Backbone(8, width=0.125), kr.ResNet(8, width=0.125):
        assert {layer.compute_dtype for layer in model.layers} == {"float32"}


@pytest.mark.parametrize(
    ("gpu", "bfloat16", "expected"),
    [
        (None, False, ("float32", False, True)),
        (None, True, ("mixed_bfloat16", False, True)),
        (Gpu("T4", 7.5, "0"), False, ("mixed_float16", True, False)),
        (Gpu("A100", 8.0, "0"), False, ("mixed_bfloat16", True, False)),
    ],
)
def test_each_device_gets_its_fast_path(monkeypatch, gpu, bfloat16, expected):
    monkeypatch.setattr(precision, "find_gpus", lambda: [gpu] if gpu else [])
    monkeypatch.setattr(precision, "bfloat16_is_native", lambda: bfloat16)
    runtime = precision.choose_runtime()
    assert (runtime.precision, runtime.xla, runtime.onednn) == expected
    assert precision.choose_runtime("float32", xla=False).xla is False
    assert precision.builder_precision(None) == ("mixed_bfloat16" if gpu and gpu.name == "A100" else "float32")
    assert precision.builder_precision("mixed") == (runtime.precision if gpu else "mixed_bfloat16")


def test_a_saved_model_loads_in_safe_mode_after_a_bare_import(tmp_path):
    model = randomise(kr.ResNet(8, classifier_activation=None))
    model.save(tmp_path / "m.keras")
    code = "import sys, keras_resnet, keras; print(float(keras.saving.load_model(sys.argv[1])(keras.ops.ones((1, 32, 32, 3)))[0, 0]))"  # noqa: E501
    assert float(python(code, tmp_path / "m.keras")) == pytest.approx(float(model(np.ones((1, 32, 32, 3)))[0, 0]), 1e-4)


def test_a_nested_net_equals_the_flat_one_and_trains_saves_and_exports(monkeypatch, tmp_path):
    flat = randomise(kr.ResNet(20, width=0.25))
    monkeypatch.setattr(network, "MAX_FLAT_BLOCKS", 2)
    monkeypatch.setattr(network, "NESTED_BLOCKS", 2)
    nested = kr.ResNet(20, width=0.25)
    for name, layer in layers_by_name(flat).items():
        layers_by_name(nested)[name].set_weights(layer.get_weights())
    nested.save(tmp_path / "m.keras")
    reloaded = keras.saving.load_model(tmp_path / "m.keras")
    assert isinstance(reloaded.get_layer("stage2_part2"), keras.Model)
    for model in reloaded, network.any_size(reloaded), kr.load(kr.export(reloaded, tmp_path / "deep")):
        np.testing.assert_allclose(model.predict(PIXELS, verbose=0), flat(PIXELS), atol=1e-4)


def test_zero_init_starts_each_block_as_its_shortcut():
    model = kr.ResNet(14, zero_init=True)
    stem, stage = keras.Model(model.input, [model.get_layer(n).output for n in ("stem_relu", "stage1")])(PIXELS)
    np.testing.assert_array_equal(stem, stage)


def test_stochastic_depth_drops_whole_branches_per_image_at_a_rising_rate():
    model = kr.ResNet([2, 2], stochastic_depth=0.5, dropout=0.2, width=0.125)
    skips = [layer for layer in model.layers if layer.name.endswith("_skip")]
    assert [layer.rate for layer in skips] == [0.125, 0.25, 0.375, 0.5]
    kept = np.asarray(skips[-1](np.ones((400, 2, 2, 3)), training=True)).reshape(400, -1)
    assert set(np.unique(kept)) == {0, 2} and (kept.std(1) == 0).all() and 0.8 < kept.mean() < 1.2


@pytest.mark.parametrize(("depth", "options"), [(18, {}), (50, {"version": "v1.5"})])
def test_dilation_gives_the_strided_maps_and_what_lies_between(depth, options):
    strided = randomise(kr.Backbone(depth, width=1 / 16, **options))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 65, 97, 3))
    expected = np.asarray(strided(pixels)["stage4"])
    for stride in 16, 8:
        dilated = kr.Backbone(depth, width=1 / 16, output_stride=stride, **options)
        dilated.set_weights(strided.get_weights())
        maps = dilated(pixels)
        assert list(maps) == ["stage1", "stage2", "stage3", "stage4"]
        step = 32 // stride
        np.testing.assert_allclose(maps["stage4"][:, ::step, ::step], expected, atol=1e-4 * np.abs(expected).max())


def test_the_detection_split_composes_to_the_whole():
    model = randomise(kr.ResNet18(width=0.125, classes=7, frozen_batch_norm=True, classifier_activation=None))
    shared, per_region = kr.detection_split(model)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3))
    assert shared(np.zeros((1, 320, 480, 3))).shape == (1, 20, 30, 32)
    np.testing.assert_allclose(per_region(shared(pixels), training=True), model(pixels), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weights", [None, "none", "None"])
def test_a_backbone_with_random_weights_trains_its_batch_norm(weights):
    backbone = kr.Backbone([1], family="cifar", weights=weights)
    backbone(np.full((2, 8, 8, 3), 255, "float32"), training=True)
    assert np.asarray(backbone.get_layer("stem_bn").moving_mean).any()


@pytest.mark.parametrize(
    ("options", "strides", "channels"),
    [
        ({"depth": 18, "stem": "7x7"}, [4, 4, 8, 16, 32], [8, 8, 16, 32, 64]),
        ({"depth": 50, "stem": "deep", "shortcut": "D", "output_stride": 16}, [4, 4, 8, 16, 16], [8, 32, 64, 128, 256]),
        ({"depth": 8, "version": "v2", "squeeze_excite": 0.5}, [1, 1, 2, 4], [2, 2, 4, 8]),
    ],
)
def test_a_network_knows_its_stages(options, strides, channels):
    model = kr.ResNet(width=0.125, input_shape=(64, 64, 3), **options)
    stages = Stages(model)
    assert ([stage.stride for stage in stages], [stage.channels for stage in stages]) == (strides, channels)
    assert [64 // stage.output.shape[1] for stage in stages] == strides
    assert all(layer.name.startswith(stage.name) for stage in stages for layer in stage.layers)
    stages.train_from(-1)
    assert {weight.path.split("_")[0].split("/")[0] for weight in model.trainable_weights} - {"final"} == {
        stages[-1].name,
        "logits",
    }


def test_frozen_batch_norm_survives_unfreezing_and_saving(tmp_path):
    model = keras.Sequential([keras.Input((32, 32, 3)), kr.ResNet([1], family="cifar", frozen_batch_norm=True)])
    model.save(tmp_path / "m.keras")
    for each in model, keras.saving.load_model(tmp_path / "m.keras"):
        each.trainable = False
        each.trainable = True
        before = each.get_weights()
        each.compile("sgd", "sparse_categorical_crossentropy")
        each.train_on_batch(PIXELS, np.arange(3))
        moved = {w.name for w, old in zip(each.weights, before, strict=True) if not np.array_equal(w.numpy(), old)}
        assert moved == {"kernel", "bias"}


def test_a_single_label_keeps_its_head_and_a_detector_takes_other_channels():
    preprocessing = Preprocessing(height=32, width=32)
    names = ClassNames(ModelInterface(task="multilabel", class_names=("cracked",), preprocessing=preprocessing))
    model = kr.ResNet([1, 1], width=0.125, class_names=names)
    np.testing.assert_allclose(kr.ResNet(weights=model)(PIXELS), model(PIXELS), atol=1e-6)
    detector = kr.Detector(class_names=["crack"], weights=model, input_shape=(32, 32, 6))
    colour, doubled = (each.get_layer("stem_conv").get_weights()[0] for each in (model, detector))
    np.testing.assert_allclose(doubled, np.tile(colour, (1, 1, 2, 1)) / 2)
