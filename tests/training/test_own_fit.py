"""The parts of `train` in a user's own `model.fit`."""

import gc

import keras
import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.config.settings import PHOTO_PREPROCESSING
from keras_resnet.models.backbone import Stages
from keras_resnet.models.introspection import classifier_record, record_of
from keras_resnet.training.history import read_history
from tests.helpers import TINY, stripes

SPARSE = "sparse_categorical_crossentropy"


@pytest.fixture(scope="module")
def data(photos):
    return kr.dataset(photos, size=72, batch_size=10)


def assert_describes(record, data):
    """The record may also know the images that its backbone was trained on."""
    wanted = data.class_names.interface
    assert record.interface.replace(trained_on=wanted.trained_on) == wanted
    assert set(wanted.trained_on) <= set(record.trained_on)


def test_the_split_and_the_head_are_those_of_train(photos, data, backbone_run, tmp_path):
    run = kr.train(
        photos, tmp_path, weights=backbone_run, size=72, resize="stretch", val_fraction=0.15, precision="float32"
    )
    assert {part: data.files[part] for part in ("train", "val")} == run.split
    assert data.counts == run.record.data.counts and tuple(data.class_names) == run.class_names

    model = kr.ResNet(weights=backbone_run, class_names=data.class_names)
    metrics = kr.fit_head(model, data, precision="float32")
    ours, theirs = model.predict(data.test, verbose=0), kr.load(run).predict(data.test.split)
    assert model.count_params() == run.load_model().count_params()
    # The photos were resized with another filter.
    np.testing.assert_allclose(ours, theirs, atol=0.1)
    model.compile("adam", SPARSE, metrics=["accuracy"])
    loss, accuracy = model.evaluate(data.val, verbose=0)
    assert (loss, accuracy) == pytest.approx((metrics["val_loss"], metrics["val_accuracy"]), abs=1e-3)
    assert_describes(record_of(model), data)

    body = model.get_weights()[:-2]
    model.fit(data.train, epochs=3, verbose=0)
    assert all(map(np.array_equal, body, model.get_weights()))
    assert model.evaluate(data.val, verbose=0)[1] >= accuracy


def test_photos_are_resized_as_train_resizes_them_for_imagenet_weights(hub):
    assert hub("timm/resnet18.a1_in1k").record.preprocessing.replace(crop_fraction=None) == PHOTO_PREPROCESSING


def test_each_epoch_has_new_views_and_the_cache_goes_with_the_last_split(photos):
    data = kr.dataset(photos, size=72, batch_size=10, label_mode="categorical", balance_classes=True)
    train, test = data.train, data.test
    del data
    gc.collect()
    first = list(train)
    assert [x.shape for x in first[0]] == [(10, 72, 72, 3), (10, 3), (10,)] and len(first) == 3
    assert np.array_equal(first[0][0], train[0][0])
    train.on_epoch_end()
    assert not np.array_equal(first[0][0], train[0][0])
    assert [len(x) for x, _ in test] == [10, 2]
    folder = train.cache.path
    del train, test
    gc.collect()
    assert not folder.exists()


def test_several_labels_an_image_get_a_sigmoid_and_thresholds():
    x, y = stripes()
    bright = np.arange(len(y)) % 3 == 0
    data = kr.dataset((np.where(bright[:, None, None, None], x // 2 + 128, x // 2), np.c_[y, bright]))
    model = kr.ResNet(class_names=data.class_names, **TINY)
    assert kr.fit_head(model, data)["val_map"] > 0.9
    assert model.layers[-1].activation is keras.activations.sigmoid and len(record_of(model).thresholds) == 2
    assert data.val[0][1].shape[1:] == (2,)
    fitted, callback = model.get_weights()[-2], kr.FineTuning(data)
    callback.set_model(model)
    callback.on_train_begin()
    assert np.linalg.norm(model.get_weights()[-2]) < 0.9 * np.linalg.norm(fitted)
    with pytest.raises(kr.UserError, match="need a sigmoid"):
        kr.fit_head(kr.ResNet(input_shape=data.input_shape, classes=2, **TINY), data)


def test_a_head_of_ones_own_is_fitted_and_its_network_freezes_by_stage(data, backbone_run):
    backbone = kr.ResNet(weights=backbone_run, include_top=False, pooling="avg")
    model = keras.Sequential([keras.Input(data.input_shape), backbone, keras.layers.Dropout(0.2)])
    model.add(keras.layers.Dense(3, "softmax"))
    assert kr.fit_head(model, data)["accuracy"] > 0.8
    assert np.mean(model.predict(data.test, verbose=0).argmax(1) == np.concatenate([y for _, y in data.test])) > 0.8
    assert len(model.trainable_weights) == 2
    assert_describes(classifier_record(model), data)
    assert classifier_record(keras.Sequential([keras.Input(data.input_shape), backbone, keras.layers.Dense(3)])) is None
    unfitted = keras.Sequential([keras.Input(data.input_shape), backbone, keras.layers.Dense(3, "softmax")])
    assert_describes(kr.load(unfitted, class_names=data.class_names).interface, data)

    backbone.trainable = False
    kr.freeze(model, "stage3")
    last = [layer.kernel.path for layer in Stages(backbone)[4].layers if isinstance(layer, keras.layers.Conv2D)]
    assert [weight.path for weight in model.trainable_weights[:-2]] == last
    kr.freeze(model, None, batch_norm=False)
    assert all(layer.trainable for layer in backbone.layers)
    with pytest.raises(kr.UserError, match="0 to 4"):
        kr.freeze(model, 5)


@pytest.mark.parametrize("recipe", ["fast", "paper", "finetune"])
def test_a_recipes_optimizer_follows_its_schedule_and_survives_saving(recipe, tmp_path):
    model = kr.ResNet([1], width=0.25, input_shape=(8, 8, 1), classes=2)
    model.compile(kr.optimizer(recipe, model, 10, epochs=4, learning_rate=0.05, weight_decay=0.02), SPARSE)
    model.train_on_batch(*stripes(8))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert type(loaded) is type(model.optimizer) and loaded.get_config() == model.optimizer.get_config()
    schedule = kr.schedule(recipe, model, range(10), epochs=4, learning_rate=0.05)
    assert float(loaded.learning_rate) == pytest.approx(float(schedule(1)))
    assert max(float(schedule(step)) for step in range(6)) == pytest.approx(0.05) and schedule(39) > schedule(40) == 0


def test_callbacks_see_the_real_epochs_and_can_stop_a_run(tmp_path):
    seen, history = [], keras.callbacks.History()
    stopping = keras.callbacks.EarlyStopping(min_delta=100, patience=2, restore_best_weights=True)
    best = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: seen.append(n)), history, stopping, best]
    run = kr.train(stripes(), tmp_path / "run", epochs=9, batch_size=20, callbacks=callbacks, **TINY)
    assert seen == history.epoch == [0, 1, 2]
    assert run.metrics["val"]["loss"] == pytest.approx(history.history["val_loss"][0], abs=1e-4)
    first = keras.saving.load_model(tmp_path / "1.keras")
    assert all(map(np.array_equal, first.get_weights(), run.load_model().get_weights()))
    with pytest.raises(kr.UserError, match="schedule sets the learning rate"):
        kr.train(stripes(), tmp_path / "other", callbacks=[keras.callbacks.ReduceLROnPlateau()])


def test_pretrained_weights_take_any_number_of_channels(backbone_run, tmp_path):
    colour = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3))
    three, six = (kr.ResNet(weights=backbone_run, input_shape=(16, 16, channels)) for channels in (3, 6))
    np.testing.assert_allclose(six(np.tile(colour, 2)), three(colour), atol=1e-5)
    assert kr.ResNet(input_shape=(8, 8, 13), classes=4, **TINY)(np.full((2, 8, 8, 13), 99)).shape == (2, 4)
    with pytest.raises(kr.UserError, match="takes 6 channels"):
        kr.export(six, tmp_path)


def test_class_names_keep_only_the_weights_own_classifier(backbone_run):
    own = backbone_run.load_model().get_weights()[-2]
    assert np.array_equal(kr.ResNet(weights=backbone_run, class_names=backbone_run.class_names).get_weights()[-2], own)
    record = record_of(kr.ResNet(weights=backbone_run, class_names=["a", "b"]))
    assert (record.class_names, record.head_stages, record.head_sqrt) == (("a", "b"), 3, True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: kr.dataset(stripes(), epochs=3), "Unknown setting 'epochs'"),
        (lambda data: kr.dataset(stripes(), mixup=0.2), "label_mode='categorical'"),
        (lambda data: kr.ResNet(class_names=["a", "a"], **TINY), "different name"),
        (lambda data: kr.ResNet(class_names=["a", "b"], classes=3, **TINY), "Give only the names"),
        (lambda data: kr.fit_head(kr.ResNet(classes=3, **TINY), data), "input_shape=data.input_shape"),
        (lambda data: kr.fit_head(kr.ResNet(input_shape=data.input_shape, **TINY), data), "1000 outputs"),
    ],
)
def test_mistakes_are_named(data, call, message):
    with pytest.raises(kr.UserError, match=message):
        call(data)


@pytest.mark.parametrize(("rate", "kept"), [(0.01, True), (1e-9, False)])
def test_a_fit_is_kept_only_if_it_helps_and_its_report_says_so(rate, kept, tmp_path):
    data = kr.dataset(stripes(200), batch_size=10)
    model = kr.ResNet([1], width=0.5, class_names=data.class_names, frozen_batch_norm=True)
    before, keeper, report = model.get_weights(), kr.FineTuning(data), kr.Report(tmp_path, data)
    model.compile(keras.optimizers.Adam(rate), SPARSE, metrics=["sparse_categorical_accuracy"])
    logs = model.fit(data.train, validation_data=data.val, epochs=2, callbacks=[keeper, report], verbose=0).history
    assert keeper.kept is kept and all(map(np.array_equal, before, model.get_weights())) is not kept
    assert ("were discarded" in (tmp_path / "report.html").read_text()) is not kept
    assert [row["val_accuracy"] for row in read_history(tmp_path)] == logs["val_sparse_categorical_accuracy"]
    loss, accuracy = model.evaluate(data.val, verbose=0)
    assert (report.metrics["val"]["loss"], report.metrics["val_top1"]) == pytest.approx((loss, accuracy), abs=1e-4)
    assert not kept or loss < logs["val_loss"][-1]


def with_own_head(data, backbone_run, activation=None):
    base = kr.ResNet(weights=backbone_run, include_top=False, pooling="avg")
    head = keras.layers.Dense(len(data.class_names), activation)
    model = keras.Sequential([keras.Input(data.input_shape), base, head])
    kr.fit_head(model, data)
    return base, model


def test_a_base_is_released_in_the_usual_way_after_fit_head(data, backbone_run):
    base, model = with_own_head(data, backbone_run, "softmax")
    kernels = [layer.kernel.path for layer in base.layers if isinstance(layer, keras.layers.Conv2D)]
    base.get_layer("stem_conv").trainable = True
    assert len(model.trainable_weights) == 3
    base.trainable = True
    assert [weight.path for weight in model.trainable_weights[:-2]] == kernels


def test_fitted_logits_are_read_as_their_task_reads_them(data, backbone_run):
    _, model = with_own_head(data, backbone_run)
    images = data.val[0][0]
    np.testing.assert_allclose(kr.load(model).predict(images), keras.ops.softmax(model(images)), atol=1e-4)


def test_predict_takes_a_split_in_the_order_of_its_files(photos, data, backbone_run, capsys):
    classifier = kr.load(with_own_head(data, backbone_run, "softmax")[1], class_names=data.class_names)
    assert "preprocessing" not in capsys.readouterr().err
    for part in ("train", "val", "test"):
        assert [row["file"] for row in classifier.predict(getattr(data, part), labels=True)] == data.files[part]
    files = [photos / name for name in data.files["val"]]
    np.testing.assert_allclose(classifier.predict(data.val), classifier.predict(files), atol=1e-5)
    with pytest.raises(kr.UserError, match="has labels too"):
        classifier.predict(keras.utils.image_dataset_from_directory(photos))


def test_split_folders_are_not_taken_for_classes(photos):
    batches = keras.utils.image_dataset_from_directory(photos, image_size=(16, 16))
    with pytest.raises(kr.UserError, match="folder of splits"):
        kr.dataset(batches)
    assert kr.dataset({"train": batches, "class_names": batches.class_names}).class_names == ["Train", "test"]


def test_an_h5_file_is_sent_to_load_weights(tmp_path):
    kr.ResNet(**TINY).save_weights(tmp_path / "own.weights.h5")
    with pytest.raises(kr.UserError, match="load_weights"):
        kr.ResNet(weights=tmp_path / "own.weights.h5")
