"""The GPUs that the backend sees."""

import os
from dataclasses import dataclass

import keras

from keras_resnet.console import note
from keras_resnet.runtime.cuda import has_nvidia_card
from keras_resnet.runtime.processes import GROWING_MEMORY
from keras_resnet.runtime.processor import CORES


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


def share_gpu_memory() -> None:
    """Have this process take GPU memory only as it needs it, so that its children get the rest."""
    on_jax = keras.backend.backend() == "jax"
    variable = "XLA_PYTHON_CLIENT_PREALLOCATE" if on_jax else "TF_FORCE_GPU_ALLOW_GROWTH"
    if variable not in os.environ and not (_grow_on_jax() if on_jax else _grow_on_tensorflow()):
        note(
            "This process already holds most of the GPU's memory, so trials may run out of it. "
            f"If they do, restart it with {variable}={GROWING_MEMORY[variable]} and search again."
        )


def _grow_on_jax() -> bool:
    """False if JAX has preallocated already. It reads these options once, when it first looks for devices."""
    import jax

    options = jax.config.jax_pjrt_client_create_options
    if has_nvidia_card() and not options:
        jax.config.update("jax_pjrt_client_create_options", {"preallocate": False})
    try:
        memory = [device.memory_stats() or {} for device in jax.local_devices()]
    finally:
        jax.config.update("jax_pjrt_client_create_options", options)
    return all(each.get("pool_bytes", 0) <= each.get("bytes_limit", 0) / 2 for each in memory)


def _grow_on_tensorflow() -> bool:
    """False if TensorFlow has started without memory growth, which can't be changed afterwards."""
    import tensorflow as tf

    try:
        for card in tf.config.get_visible_devices("GPU"):
            # Virtual devices have the memory limits that the user gave them.
            if not tf.config.get_logical_device_configuration(card):
                tf.config.experimental.set_memory_growth(card, True)
    except RuntimeError:
        return False
    return True


def worker_environments(count: int) -> list[dict[str, str]]:
    """The variables that give each of several processes its share of this machine."""
    if count == 1:
        return [{}]
    if gpus := find_gpus():
        return [{"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)].cuda_id, **GROWING_MEMORY} for n in range(count)]
    return [{"TF_NUM_INTRAOP_THREADS": str(max(1, CORES // count))}] * count
