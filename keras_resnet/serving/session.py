"""Load an export the way TF Serving does. As a program, it replays the warm-up requests with Keras kept out."""

import copy
import json
import sys
from pathlib import Path
from typing import Any

from keras_resnet.serving.memory import release

WARM_UP = "assets.extra/tf_serving_warmup_requests"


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
        release()
        predictions[signature] = {name: value.tolist() for name, value in outputs.items()}
    return predictions


if __name__ == "__main__":
    # TensorFlow would also import the other two, where they are installed.
    sys.modules |= dict.fromkeys(("keras", "jax", "pandas"))  # type: ignore[arg-type]
    print(json.dumps(replay(Path(sys.argv[1])), default=bytes.decode))
