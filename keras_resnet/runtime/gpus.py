"""The GPUs that the backend sees."""

import os
from dataclasses import dataclass

import keras

from keras_resnet.runtime.processor import CORES

# Neither backend then takes a whole card's memory at its first operation.
GROWING_MEMORY = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: float
    # What `CUDA_VISIBLE_DEVICES` calls it.
    cuda_id: str


def find_gpus() -> list[Gpu]:
    """This host's, without taking any of their memory."""
    listed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    found = _from_jax() if keras.backend.backend() == "jax" else _from_tensorflow()
    return [Gpu(name, capability, listed[index] if listed else str(index)) for index, name, capability in found]


def _from_jax() -> list[tuple[int, str, float]]:
    import jax

    cards = [(each, str(getattr(each, "compute_capability", ""))) for each in jax.local_devices()]
    return [
        (card.local_hardware_id, card.device_kind, float(capability) if capability[:1].isdigit() else 0)
        for card, capability in cards
        if card.platform == "gpu"
    ]


def _from_tensorflow() -> list[tuple[int, str, float]]:
    import tensorflow as tf

    found = []
    for card in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(card)
        major, minor = details.get("compute_capability", (0, 0))
        found.append((int(card.name.rpartition(":")[2]), details.get("device_name", "GPU"), major + minor / 10))
    return found


def worker_environments(count: int) -> list[dict[str, str]]:
    """The variables that give each of several processes its share of this machine."""
    if count == 1:
        return [{}]
    if gpus := find_gpus():
        return [{"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)].cuda_id, **GROWING_MEMORY} for n in range(count)]
    return [{"TF_NUM_INTRAOP_THREADS": str(max(1, CORES // count))}] * count
