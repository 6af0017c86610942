"""Stop a run that would go to the CPU only because the GPU's libraries don't load."""

import os
import re
import subprocess
import sys
from pathlib import Path

import keras

from keras_resnet.errors import UserError
from keras_resnet.runtime import processes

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


def refuse_cpu_fallback() -> None:
    """For a backend that has found no GPU. Raise if the machine has one, unless the user chose the CPU."""
    if not has_nvidia_card() or _cpu_was_chosen():
        return
    backend = keras.backend.backend()
    program, extra, cpu_setting = BACKENDS[backend]
    raise UserError(
        f"This machine has an NVIDIA GPU, but {backend} can't use it: {_load_errors(program)}. "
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
    if keras.backend.backend() == "jax":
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
