"""Load an export the way TF Serving does, and replay its warm-up requests in a new process that has no Keras."""

import copy
import ctypes
import gc
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from keras_resnet.errors import UserError
from keras_resnet.runtime import processes

WARM_UP = "assets.extra/tf_serving_warmup_requests"
# How Python, NumPy, C++, TensorFlow and XLA put it.
EXHAUSTED = ("MemoryError", "bad_alloc", "ResourceExhausted", "RESOURCE_EXHAUSTED", "Cannot allocate memory")
OUT_OF_MEMORY = "Nothing was exported: memory ran out. ResNet-50 needs 2.7 GB. Free some, or use a larger machine."


class ServedModel:
    """`tf.saved_model.load` passes exports that the server fails, so this uses the graph Session loader."""

    def __init__(self, folder: Path) -> None:
        import tensorflow as tf

        v1 = tf.compat.v1
        self.session = v1.Session(graph=tf.Graph(), config=v1.ConfigProto(device_count={"GPU": 0}))
        with self.session.graph.as_default():
            loaded = v1.saved_model.loader.load(self.session, ["serve"], str(folder))
        # Copies, because a part of the message would keep its weights in memory.
        self.signatures = {name: copy.deepcopy(each) for name, each in loaded.signature_def.items()}

    def __call__(self, signature: str = "serving_default", **inputs: Any) -> dict[str, Any]:
        definition = self.signatures[signature]
        feeds = {definition.inputs[name].name: value for name, value in inputs.items()}
        return self.session.run({name: tensor.name for name, tensor in definition.outputs.items()}, feeds)


def replay(folder: Path) -> dict[str, dict[str, Any]]:
    import tensorflow as tf
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    predictions = {}
    for record in tf.compat.v1.io.tf_record_iterator(str(folder / WARM_UP)):
        request = PredictionLog.FromString(record).predict_log.request
        signature = request.model_spec.signature_name
        # A session keeps four copies of the kernels for each signature that it has run.
        model = ServedModel(folder)
        with model.session:
            outputs = model(signature, **{name: tf.make_ndarray(value) for name, value in request.inputs.items()})
        del model
        release_memory()
        predictions[signature] = {name: value.tolist() for name, value in outputs.items()}
    # Text comes as bytes.
    return json.loads(json.dumps(predictions, default=bytes.decode))


def replay_in_new_process(folder: Path) -> dict[str, dict[str, Any]]:
    release_memory()
    failure = "Nothing was exported: the server's loader fails on this model. "
    # With a heap for each thread, glibc would not reuse what another thread has freed.
    return json.loads(run_module(__name__, folder, failure, MALLOC_ARENA_MAX="1"))


def release_memory() -> None:
    """Return freed memory to the system. Graphs hold reference cycles, and glibc keeps what it has once had."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def run_module(module: str, folder: object, failure: str = "", **environment: str) -> str:
    """The last line that a module prints in a new process. If it fails, its last error follows `failure`."""
    command, variables = processes.command(module, folder), processes.environment(**environment)
    done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if done.returncode == processes.KILLED or (done.returncode and any(sign in done.stderr for sign in EXHAUSTED)):
        raise UserError(OUT_OF_MEMORY)
    if done.returncode:
        raise UserError(failure + (done.stderr.strip().splitlines() or [f"Exit status {done.returncode}."])[-1])
    return done.stdout.splitlines()[-1]


if __name__ == "__main__":
    # TensorFlow would also import the other two, where they are installed.
    sys.modules |= dict.fromkeys(("keras", "jax", "pandas"))  # type: ignore[arg-type]
    print(json.dumps(replay(Path(sys.argv[1]))))
