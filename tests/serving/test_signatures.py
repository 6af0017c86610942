import json
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import keras_resnet as kr
from keras_resnet.inference.frozen import freeze
from keras_resnet.inference.keras_runtime import in_float32
from keras_resnet.serving import verify
from keras_resnet.serving.graph_images import MAX_PARTS
from keras_resnet.serving.session import ServedModel, replay
from tests.helpers import picture, randomise, saved
from tests.image_forms import bad_forms, good_forms

GOOD = [content for form, (content, _) in good_forms().items() if "tiff" not in form]
FILES = np.array([*bad_forms().values(), *GOOD, b"BM"], object)
OK = np.array([content in GOOD for content in FILES])


def test_good_rows_get_predicts_answer_and_bad_rows_nothing(served, photo_run, tmp_path):
    classifier, prediction = kr.load(photo_run), served(image_bytes=FILES)
    for number, content in enumerate(GOOD):
        (tmp_path / str(number)).write_bytes(content)
    expected = classifier.predict([tmp_path / str(number) for number in range(len(GOOD))])
    np.testing.assert_array_equal(prediction["ok"], OK)
    np.testing.assert_allclose(prediction["probabilities"][OK], expected, atol=0.02)
    np.testing.assert_array_equal(prediction["scores"], -np.sort(-prediction["probabilities"]))
    best = prediction["probabilities"][OK].argmax(1)
    assert [row[0].decode() for row in prediction["labels"][OK]] == [classifier.class_names[index] for index in best]
    assert not prediction["probabilities"][~OK].any() and set(prediction["labels"][~OK].ravel()) == {b""}


def test_embed_gives_the_classifiers_input(served, photo_run):
    prediction = served("embed", image_bytes=FILES)
    kernel, bias = photo_run.load_model().get_layer("logits").get_weights()
    expected = served(image_bytes=FILES)["probabilities"][OK]
    np.testing.assert_allclose(tf.nn.softmax(prediction["features"][OK] @ kernel + bias), expected, atol=1e-5)
    assert not prediction["features"][~OK].any() and (prediction["ok"] == OK).all()


def test_empty_and_wholly_bad_batches(served):
    assert served(image_bytes=np.array([], object))["labels"].shape == (0, 3)
    assert served("embed", image_bytes=np.array([], object))["features"].shape == (0, 32)
    assert served("serve_pixels", images=np.zeros((0, 50, 60, 3), np.uint8))["probabilities"].shape == (0, 3)
    assert served(image_bytes=[b"", b"x"])["ok"].tolist() == [False, False]


def test_a_header_without_end_fails_only_its_own_row(served):
    jpeg = saved(picture(), "JPEG")
    endless = jpeg[:2] + b"\xff" * (MAX_PARTS + 1) + jpeg[2:]
    assert served(image_bytes=[endless, jpeg])["ok"].tolist() == [False, True]


def test_threads_get_their_own_rows(served):
    expected = served(image_bytes=FILES)["probabilities"]

    def gap(seed):
        chosen = np.random.default_rng(seed).integers(len(FILES), size=6)
        return np.abs(served(image_bytes=FILES[chosen])["probabilities"] - expected[chosen]).max()

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(gap, range(40))) < 1e-4


def test_a_version_is_ready_to_deploy(version, served, photo_run):
    assert set(replay(version)) == {"serving_default", "serve_pixels", "embed"}
    metadata = json.loads((version / "assets.extra/metadata.json").read_text())
    assert (metadata["source"], metadata["metrics"]["test_top1"]) == (None, 1)
    for name in "serving_default", "serve_pixels", "embed":
        tensors = [*served.signatures[name].inputs.values(), *served.signatures[name].outputs.values()]
        assert {tensor.tensor_shape.dim[0].size for tensor in tensors} == {-1}
    graph = saved_model_pb2.SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    convolutions = [node for node in graph.node if node.op == "Conv2D"]
    # The three signatures share their kernels.
    assert (len(convolutions), len({node.input[1] for node in convolutions})) == (18, 6)
    assert "FusedBatchNormV3" not in {node.op for node in graph.node}


@pytest.mark.parametrize(
    "options",
    [
        {"version": "v2", "shortcut": "C"},
        {"shortcut": "B"},
        {"stem": "7x7", "squeeze_excite": 0.25},
        {"stages": [1], "block": "bottleneck", "groups": 4},
    ],
)
def test_folding_is_exact(options):
    model = randomise(kr.ResNet(classifier_activation=None, **{"stages": [1, 1], "family": "cifar"} | options))
    images = tf.random.stateless_uniform((2, 32, 32, 3), (0, 0), 0, 255)
    frozen = freeze(model, (32, 32, 3))
    np.testing.assert_allclose(frozen.function()(images)[0], model(images), rtol=1e-4, atol=1e-4)
    assert not {"PartitionedCall", "Slice"} & {node.op for node in frozen.graph.node}


@pytest.mark.parametrize("side", [32, 29])
def test_pixels_that_nothing_reads_are_not_computed(side):
    model = kr.ResNet(
        [2, 1, 1], block="bottleneck", shortcut="B", input_shape=(side, side, 3), classifier_activation=None
    )
    images, frozen = (
        tf.random.stateless_uniform((2, side, side, 3), (0, 0), 0, 255),
        freeze(randomise(model), (side, side, 3)),
    )
    np.testing.assert_allclose(frozen.function()(images)[0], model(images), rtol=1e-4, atol=1e-3)
    strided = [n.name for n in frozen.graph.node if n.op == "Conv2D" and n.attr["strides"].list.i[1] == 2]
    assert len(strided) == 2 and "stage1_block2_conv2" in strided[0]


def test_a_users_mixed_precision_model_on_our_backbone(tmp_path, capsys):
    keras.utils.set_random_seed(0)
    backbone = randomise(kr.ResNet(8, include_top=False, pooling="avg", precision="mixed_bfloat16"))
    layers = [keras.layers.RandomFlip(), backbone, keras.layers.Dense(7, "relu"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((20, 30, 3)), *layers])
    version = kr.export(model, tmp_path / "own", class_names=["no", "yes"])
    assert "stretched to 20x30" in capsys.readouterr().err
    assert backbone.get_layer("stem_conv").compute_dtype == "bfloat16"

    (tmp_path / "photos").mkdir()
    files = [tmp_path / "photos" / name for name in ("a.png", "b.jpg", "c.jpg", "d.jpg")]
    for seed, file in enumerate(files):
        picture(77, 51, seed).save(file, quality=95)
    (batch,) = keras.utils.image_dataset_from_directory(
        tmp_path / "photos", None, image_size=(20, 30), shuffle=False, verbose=False
    )
    served, contents = ServedModel(version), [file.read_bytes() for file in files]
    with in_float32(model):
        expected = tf.nn.softmax(model(batch, training=False))
    np.testing.assert_allclose(served(image_bytes=contents)["probabilities"], expected, atol=1e-5)
    assert served("embed", image_bytes=contents)["features"].shape == (4, 7)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (tf.function(lambda x: x + 1, jit_compile=True), "needs XLA"),
        (lambda x: tf.numpy_function(np.abs, [x], tf.float32), "calls Python"),
        (lambda x: tf.cast(tf.cast(x, tf.bfloat16) * 2, tf.float32), "half precision"),
        pytest.param(
            lambda x: tf.raw_ops.DecodeJxl(contents=tf.strings.as_string(x[0])),
            "newer than TF Serving",
            marks=pytest.mark.skipif(
                not hasattr(tf.raw_ops, "DecodeJxl"), reason="this TensorFlow is as old as the server"
            ),
        ),
    ],
)
def test_what_the_server_cannot_run_is_refused(function, message, tmp_path):
    signature = tf.function(lambda x: function(x), autograph=False).get_concrete_function(tf.TensorSpec([None]))
    tf.saved_model.save(tf.Module(), str(tmp_path), signature)
    with pytest.raises(kr.UserError, match=message):
        verify.check_ops(tmp_path)
