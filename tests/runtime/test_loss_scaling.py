"""Loss scaling on two virtual devices."""

import json

from tests.helpers import python

PROGRAM = """
import json, sys, keras_resnet as kr, keras, numpy as np, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from keras_resnet.runtime.devices import CompiledReplicas
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

def step(kind, wrap, second_input):
    with strategy.scope():
        inputs = keras.Input((1,))
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="mixed_float16")
        model = kind(inputs, dense(inputs))
        model.compile(wrap(keras.optimizers.SGD(1.0)), "mse")
    x = np.array([[0.5], [second_input]], np.float32)
    model.fit(x, 0 * x, sample_weight=np.ones(2), batch_size=2, shuffle=False, verbose=0)
    scales = strategy.experimental_local_results(model.optimizer.dynamic_scale.value)
    return model, [dense.get_weights()[0].item(), *map(float, scales)]

found = {"keras": step(keras.Model, keras.optimizers.LossScaleOptimizer, 100)[1]}
found["compiled"] = step(CompiledReplicas, kr.loss_scaled, 100)[1]
found["overflow"] = step(keras.Model, kr.loss_scaled, 100)[1]
model, found["finite"] = step(keras.Model, kr.loss_scaled, 0.5)
model.save(sys.argv[1])
found["loads"] = type(keras.saving.load_model(sys.argv[1]).optimizer) is type(model.optimizer)
from keras_resnet.runtime.private import onednn_is_on
print(json.dumps(found | {"onednn": onednn_is_on()}))
"""


def test_an_overflow_on_the_second_replica_skips_the_step_everywhere(tmp_path):
    found = json.loads(python(PROGRAM, tmp_path / "model.keras", TF_ENABLE_ONEDNN_OPTS="0"))
    assert not found["onednn"]
    assert found["overflow"] == found["compiled"] == [1, 2**14, 2**14]
    assert found["finite"] == [0.5, 2**15, 2**15] and found["loads"]
    assert found["keras"][0] == -float("inf"), "Keras now checks every replica, so its own optimizer will do."
