"""A Keras model in memory as a job's starting weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from keras_resnet.console import note
from keras_resnet.data.dataset import digest
from keras_resnet.models.network import build
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.tasks import task_of


def with_weights_on_disk(settings: Mapping[str, Any], out: str | os.PathLike[str]) -> Mapping[str, Any]:
    """Trials and a resumed job open their weights by name, so a model's are saved beside `out`, named by content."""
    if not isinstance(model := settings.get("weights"), keras.Model):
        return settings
    weights = open_weights(model)
    content = b"".join(tensor.tobytes() for layer in weights.tensors.values() for tensor in layer)
    name = f"weights-{digest(weights.record.model_dump_json().encode() + content)[:12]}.keras"
    path = Path(out).expanduser().resolve().with_name(name)
    if not path.is_file():
        network = task_of(weights.record).build(weights.record) if weights.record.class_names else build(weights.record)
        weights.load_into(network, head=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another job may open the file as soon as it is there.
        unfinished = path.with_name(f".{os.getpid()}-{name}")
        network.save(unfinished)
        unfinished.replace(path)
        note(f"The starting weights are saved as {path}.")
    return {**settings, "weights": str(path)}
