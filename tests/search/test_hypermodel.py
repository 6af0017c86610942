import keras
import keras_tuner
import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.runtime.precision import AllReplicasLossScaleOptimizer
from tests.helpers import stripes


def test_a_stock_tuner_searches_it_on_one_hot_labels(tmp_path):
    hypermodel = kr.ResNetHyperModel((8, 8, 1), 2, depths=[8], shortcuts=["A", "none"], width=0.25)
    tuner = keras_tuner.GridSearch(hypermodel, "val_accuracy", max_trials=2, directory=tmp_path, seed=1)
    x, y = stripes(1200)
    tuner.search(x, np.eye(2)[y], validation_split=0.1, batch_size=16, verbose=0)
    trials = tuner.oracle.get_best_trials(2)
    assert {(trial.hyperparameters["shortcut"], trial.status) for trial in trials} == {
        ("A", "COMPLETED"),
        ("none", "COMPLETED"),
    }
    assert (np.argmax(tuner.get_best_models()[0](x), 1) == y).mean() > 0.9


def test_float16_trials_check_every_replica_for_overflow():
    hypermodel = kr.ResNetHyperModel((8, 8, 1), 2, depths=[8], precision="mixed_float16", width=0.125)
    assert isinstance(hypermodel.build(keras_tuner.HyperParameters()).optimizer, AllReplicasLossScaleOptimizer)


def test_trials_keep_their_precision_and_one_family():
    hypermodel = kr.ResNetHyperModel((8, 8, 1), 2, depths=[50, 20], precision="mixed_bfloat16", xla=True, width=0.125)
    model = hypermodel.build(keras_tuner.HyperParameters())
    assert (model.get_layer("stage3_block8_conv1").compute_dtype, model.jit_compile) == ("bfloat16", True)


def test_imagenet_weights_bring_their_own_depths(hub):
    pretrained = hub("timm/resnet18.a1_in1k")
    hypermodel, hp = kr.ResNetHyperModel((32, 32, 3), 2, weights="imagenet"), keras_tuner.HyperParameters()
    model = hypermodel.build(hp)
    assert [each.values for each in hp.space] == [[18, 34, 50], ["B"]]
    name = "stage1_block1_conv1"
    np.testing.assert_array_equal(model.get_layer(name).get_weights()[0], pretrained.tensors[name][0])
    with pytest.raises(kr.UserError, match=r"no ImageNet weights for depth 20"):
        kr.ResNetHyperModel((32, 32, 3), 2, depths=[20], weights="imagenet")


def test_a_run_brings_its_own_network(digits_run):
    hypermodel = kr.ResNetHyperModel((8, 8, 1), 3, weights=digits_run, learning_rates=[0.1, 0.01])
    model = hypermodel.build(keras_tuner.HyperParameters())
    np.testing.assert_array_equal(model.get_weights()[0], digits_run.load_model().get_weights()[0])


def test_the_tuners_own_hyperparameters_are_applied(tmp_path):
    hp, seen = keras_tuner.HyperParameters(), []
    hp.Float("learning_rate", 1e-4, 1e-1, sampling="log")
    hp.Choice("batch_size", [12, 24])
    hp.Choice("dropout", [0.25, 0.5])
    hp.Fixed("weight_decay", 0.01)

    class Spy(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            optimizer, dropout = self.model.optimizer, self.model.get_layer("dropout").rate
            seen.append((float(optimizer.learning_rate), 96 / self.params["steps"], dropout, optimizer.weight_decay))

    hypermodel = kr.ResNetHyperModel((8, 8, 1), 2, depths=[8], shortcuts=["A"], width=0.125)
    options = {"hyperparameters": hp, "max_trials": 2, "directory": tmp_path, "optimizer": "sgd", "seed": 1}
    tuner = keras_tuner.RandomSearch(hypermodel, "loss", **options)
    tuner.search(*stripes(), callbacks=[Spy()], verbose=0)
    names = ("learning_rate", "batch_size", "dropout", "weight_decay")
    listed = [[trial.hyperparameters[name] for name in names] for trial in tuner.oracle.trials.values()]
    np.testing.assert_allclose(seen, listed, rtol=1e-6)
    assert float(hypermodel.build(hp).optimizer.learning_rate) == pytest.approx(hp["learning_rate"])

    hp.Float("momentum", 0.5, 0.9)
    with pytest.raises(kr.UserError, match="can't apply the hyperparameter 'momentum'"):
        keras_tuner.RandomSearch(hypermodel, "loss", **options, overwrite=True)


def test_the_datas_class_names_choose_the_shape_and_the_loss():
    x, y = stripes()
    data, hp = kr.dataset((x, np.c_[y, np.arange(len(y)) % 3 == 0])), keras_tuner.HyperParameters()
    hypermodel = kr.ResNetHyperModel(class_names=data.class_names, depths=[8], width=0.125)
    model = hypermodel.build(hp)
    assert "val_accuracy" in hypermodel.fit(hp, model, data.train, validation_data=data.val, verbose=0).history
    assert (model.input_shape[1:], model.loss.name) == (data.input_shape, "masked_binary_crossentropy")
