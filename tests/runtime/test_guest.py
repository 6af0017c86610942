"""Importing or calling the package leaves the user's process as it was."""

from tests.helpers import python, stripes_file

PROGRAM = """
import logging, os, random, sys, warnings
import keras, keras_tuner, numpy as np, sklearn.linear_model, scipy.stats, scipy.spatial, huggingface_hub.file_download
import matplotlib.figure, onnxruntime, requests, tensorflow_serving.apis.predict_pb2

KINDS = keras.layers.Conv2D, keras.layers.BatchNormalization, keras.Model

def state():
    root = logging.getLogger()
    return {
        "environment": dict(os.environ),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "warnings": list(warnings.filters),
        "logging": (root.level, list(root.handlers), root.manager.disable),
        "classes": [{k: v for k, v in vars(kind).items() if callable(v)} for kind in KINDS],
        "policy": keras.config.dtype_policy().name,
    }

logging.disable(logging.DEBUG)
before = state()
import keras_resnet as kr
data, out = sys.argv[1:]
settings = dict(stages="1", width=0.25, epochs=1, dropout=0.1, mixup=0.2)
run = kr.train(data, out + "/run", **settings)
kr.evaluate(run, data)
kr.load(kr.export(run, out + "/export", format="onnx", int8=True))
print([name for name, value in state().items() if value != before[name]])
"""


def test_nothing_global_changes(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    assert python(PROGRAM, stripes_file(tmp_path / "data.npz"), tmp_path) == "[]\n"
