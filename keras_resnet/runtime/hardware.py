"""What this machine's processor and GPUs can do."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.runtime import private, processes
from keras_resnet.runtime.processes import CORES, GROWING_MEMORY

# For each backend: a program that looks for GPUs, the extra that installs CUDA, and how to choose the CPU.
BACKENDS = {
    "tensorflow": ("import tensorflow as tf; tf.config.list_physical_devices('GPU')", "gpu", "CUDA_VISIBLE_DEVICES=-1"),
    "jax": ("import jax; jax.devices()", "jax-gpu", "JAX_PLATFORMS=cpu"),
}
# TensorFlow names a missing library only at this level of logging.
VERBOSE = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=2,dlopen_checker=2"}
REASON = re.compile(
    r"(?:Could not load dynamic library|failed call to cuInit|Ignoring visible gpu|CUDA backend failed|"
    r"a CUDA-enabled jaxlib|^\w+Error: )[^;\n]*(?:; dlerror[^;\n]*)?",
    re.MULTILINE,
)
DEVICE_FILES = Path("/dev")


def backend() -> str:
    # Not at the top: importing Keras imports our layers, which need this module.
    import keras

    return keras.backend.backend()


@cache
def instruction_sets() -> frozenset[str]:
    """Linux's names for them. Other systems give none, and so get plain float32."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return frozenset(next((line.split() for line in lines if line.startswith("flags")), ()))


def _onednn_computes() -> bool:
    import tensorflow as tf

    return private.onednn_is_on() and not tf.config.get_visible_devices("GPU")


@cache
def single_images_are_slow() -> bool:
    """Without AVX-512, oneDNN convolves a batch of one with variable kernels over 100 times slower than one of two."""
    return "avx2" in instruction_sets() and "avx512f" not in instruction_sets() and _onednn_computes()


@cache
def bfloat16_is_native() -> bool:
    """Elsewhere oneDNN emulates bfloat16, which is slower than float32."""
    return "avx512_bf16" in instruction_sets() and _onednn_computes()


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: float
    # What `CUDA_VISIBLE_DEVICES` calls it.
    cuda_id: str


def find_gpus() -> list[Gpu]:
    """This host's, without taking any of their memory."""
    listed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    found = _from_jax() if backend() == "jax" else _from_tensorflow()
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
    on_jax = backend() == "jax"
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


def refuse_cpu_fallback() -> None:
    """For a backend that has found no GPU. Raise if the machine has one, unless the user chose the CPU."""
    if not has_nvidia_card() or _cpu_was_chosen():
        return
    program, extra, cpu_setting = BACKENDS[backend()]
    raise UserError(
        f"This machine has an NVIDIA GPU, but {backend()} can't use it: {_load_errors(program)}. "
        f"Install keras-resnet-kit with its `{extra}` extra, and check the driver with nvidia-smi. "
        f"To run on the CPU, set {cpu_setting}."
    )


def has_nvidia_card() -> bool:
    """A scheduler such as Slurm leaves the files of other jobs' cards in place, but denies access to them."""
    return any(os.access(path, os.R_OK | os.W_OK) for path in DEVICE_FILES.glob("nvidia[0-9]*"))


def _cpu_was_chosen() -> bool:
    # CUDA shows no card if the list starts with anything but an index or a UUID.
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return True
    if backend() == "jax":
        import jax

        return bool(jax.config.jax_platforms or jax.config.values.get("jax_platform_name"))
    import tensorflow as tf

    # The cards did load, and `tf.config.set_visible_devices` has hidden them.
    return bool(tf.config.list_physical_devices("GPU"))


def _load_errors(program: str) -> str:
    """A backend logs them once, and often to no one, so a new process loads it again."""
    command, environment = [sys.executable, "-P", "-c", program], processes.environment(**VERBOSE)
    log = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace").stderr
    reasons = dict.fromkeys(reason.rstrip(". ") for reason in REASON.findall(log))
    return ". ".join(list(reasons)[:3]) or "it logs no reason, and may be a build without CUDA"
