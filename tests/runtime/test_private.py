"""Each private API that the package uses still does what it is used for."""

import io
import re
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_resnet.data.targets import Boxes
from keras_resnet.runtime import private
from keras_resnet.tasks.detect.coco_scores import Scored
from tests.helpers import ROOT


def test_no_other_module_uses_one():
    # A named tuple's `_replace` is public.
    pattern = re.compile(
        r"(?<!self)(?<!cls)(?<!os)\._(?!replace\()[a-z]|tensorflow\.python|\.src\b|compat\.proto|numpy\._"
    )
    files = [path for path in (ROOT / "keras_resnet").rglob("*.py") if pattern.search(path.read_text())]
    assert [path.name for path in files] == ["private.py"]


def test_onednn_is_on():
    """test_loss_scaling.py has a process in which it is off."""
    assert private.onednn_is_on()


def test_with_constant_weights():
    weight = tf.Variable(2.0)
    frozen = private.with_constant_weights(tf.function(lambda x: x * weight).get_concrete_function(tf.zeros(())))
    weight.assign(5)
    assert float(frozen(tf.constant(3.0))[0]) == 6


def test_keep_control_flow_in_functions():
    with tf.Graph().as_default() as graph:
        choose = tf.function(lambda x: tf.cond(x > 0, lambda: x + 1, lambda: x * x), autograph=False)
        tf.identity(choose(tf.compat.v1.placeholder(tf.float32, (), "x")), "y")
    definition, v1 = graph.as_graph_def(), tf.compat.v1
    assert "switch_merge" in str(definition)
    private.keep_control_flow_in_functions(definition)
    assert "switch_merge" not in str(definition)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(definition, name="")
        assert session.run("y:0", {"x:0": 2}) == 3


def test_all_layers():
    inner = keras.layers.Dense(1)
    assert inner in private.all_layers(keras.Sequential([keras.layers.TimeDistributed(inner)]))


def test_recorded_calls():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2), keras.layers.Rescaling(3)])
    with private.recorded_calls(model, {0: 1.0}) as calls:
        model(np.ones((1, 1)))
    assert [(call.layer.scale, float(call.output[0, 0])) for call in calls] == [(2, 3), (3, 9)]
    assert float(model(np.ones((1, 1)))[0, 0]) == 6 and len(calls) == 2


def test_producer_of():
    shared, first, second = keras.layers.ReLU(), keras.Input((1,)), keras.Input((1,))
    shared(first)
    operation, (given,) = private.producer_of(shared(second))
    assert operation is shared and given is second


def test_loss_arguments():
    assert private.loss_arguments(keras.losses.BinaryCrossentropy(from_logits=True))["from_logits"] is True


@pytest.mark.filterwarnings("ignore:The object being serialized")
def test_safe_mode():
    config = keras.saving.serialize_keras_object(lambda x: x)
    with private.safe_mode(), pytest.raises(ValueError, match="lambda"):
        keras.saving.deserialize_keras_object(config, safe_mode=False)


def test_runs_eagerly_and_is_differentiating():
    """tests/models/test_own_fit_checks.py has both on JAX."""
    seen = []

    def look():
        seen.append((private.runs_eagerly(), private.is_differentiating()))

    look()
    tf.function(look, autograph=False)()
    with keras.StatelessScope():
        look()
    with tf.GradientTape():
        look()
    assert seen == [(True, False), (False, False), (False, False), (True, True)]


def test_join_steps():
    model, x = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), np.ones((6, 1))
    model.compile("sgd", "mse")
    batches, undo = tf.data.Dataset.from_tensors((x, x)).repeat(), []
    join = keras.callbacks.LambdaCallback(on_train_begin=lambda _: undo.append(private.join_steps(model, lambda: 3)))
    for callbacks, steps in ([join], 6), ([], 8):
        model.fit(batches, steps_per_epoch=2, callbacks=callbacks, shuffle=False, verbose=0)
        undo[0]()
        assert int(model.optimizer.iterations) == steps


def test_loss_tracker():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    private.loss_tracker(model).update_state(7)
    assert model.get_metrics_result() == {"loss": 7}


def test_slot_index():
    optimizer, variables = keras.optimizers.SGD(), [keras.Variable(np.ones(n)) for n in (1, 2)]
    optimizer.build(variables)
    assert [private.slot_index(optimizer, variable) for variable in variables] == [0, 1]


def test_updates_together():
    class Recording(private.UpdatesTogether, keras.optimizers.SGD):
        def update_together(self, gradients, variables, learning_rate):
            sizes.append(len(variables))

    sizes = []
    Recording().apply([tf.ones(1)] * 3, [keras.Variable([0.0]) for _ in range(3)])
    assert sizes == [3]


def test_add_oracle_service(monkeypatch, tmp_path):
    import keras_tuner

    from keras_resnet.search.oracle import oracle_server

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    space = keras_tuner.HyperParameters()
    space.Fixed("depth", 56)
    chief = keras_tuner.oracles.RandomSearchOracle("loss", hyperparameters=space)
    for name, value in {"TUNER_ID": "worker", "ORACLE_IP": "127.0.0.1", "ORACLE_PORT": port}.items():
        monkeypatch.setenv(f"KERASTUNER_{name}", value)
    with oracle_server(chief, "127.0.0.1", port):
        worker = keras_tuner.Tuner(
            keras_tuner.oracles.RandomSearchOracle("loss"), lambda hp: keras.Sequential(), directory=tmp_path
        )
        assert worker.oracle.get_space().values == {"depth": 56}


def test_write_event(tmp_path):
    private.write_event(content := io.BytesIO(), step=3, summary={"value": [{"tag": "loss", "simple_value": 0.5}]})
    (tmp_path / "events").write_bytes(content.getvalue())
    (event,) = tf.compat.v1.train.summary_iterator(str(tmp_path / "events"))
    assert (event.step, event.summary.value[0].simple_value) == (3, pytest.approx(0.5))


def test_take_as_evaluated():
    truth = [Boxes.from_pixels([0, 0, 10, 10], [0], (50, 50))] * 2
    predicted = [truth[0], Boxes.from_pixels([20, 20, 30, 30], [0], (50, 50), scores=2)]
    scored, again = Scored(predicted, truth, 1), Scored([predicted[n] for n in (0, 0, 1)], truth[:1] * 3, 1)
    np.testing.assert_array_equal(scored.precision_on([0, 0, 1]), again.precision)


def test_running_fit():
    model, seen, x = keras.Sequential([keras.layers.Dense(1)]), [], np.ones((2, 1))
    look = lambda *_: seen.append(private.running_fit())  # noqa: E731
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=look, on_test_begin=look)
    model.compile("sgd", "mse")
    model.fit(x, x, validation_data=(x, x), initial_epoch=1, epochs=3, callbacks=[callback], verbose=0)
    assert [fit.begins for fit in seen] == [True, False, False, False] and private.running_fit() is None
    assert seen[0].model is model and seen[0].x is x and seen[0].callbacks[0] is callback


def test_files_behind():
    listed = tf.data.Dataset.range(1)
    listed.file_paths = ["a.jpg"]
    assert private.files_behind(listed.map(abs).cache().prefetch(1)) == ["a.jpg"] and not private.files_behind(None)


def test_heed_next_trainable():
    inner = keras.Sequential([keras.layers.Dense(1, trainable=False)])
    model = keras.Sequential([inner])
    private.heed_next_trainable(model)
    model.trainable = True
    assert inner.layers[0].trainable
