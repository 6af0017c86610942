"""Set up a command's process and its children, and leave a user's as it was. Importing this loads no Keras."""

import ctypes
import gc
import logging
import mmap
import os
import platform
import random
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import joblib

from keras_resnet.errors import UserError

# Unlike `os.cpu_count`, this respects a container's quota and the process's affinity.
CORES = joblib.cpu_count()
# The status after SIGKILL, with which Linux ends a process when memory runs out. Windows has no name for it.
KILLED = -9
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
HEAP_BYTES = 2**31 - 2**24
# Beyond this, threads would wait for the one heap's lock.
MAX_CORES = 8
# Without these, TensorFlow takes nearly all of a card's memory at its first operation, and JAX three quarters.
GROWING_MEMORY = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def configure_process(*, share_gpu: bool = True) -> None:
    """For the command line, which owns its process. The libraries read these once, when they are imported."""
    # TensorFlow turns oneDNN on by itself only on some processors.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if share_gpu:
        for name, value in GROWING_MEMORY.items():
            os.environ.setdefault(name, value)
    # An image large enough for Pillow's decompression-bomb warning is refused with an error anyway.
    warnings.filterwarnings("ignore", "Image size", module="PIL")


def load_backend_quietly(*, start: bool = True) -> None:
    """Set TF_CPP_MIN_LOG_LEVEL yourself to see everything. Without `start`, no device is looked for yet."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3" or "keras" in sys.modules:
        return
    # The import makes objects that stay to the end. Looking for garbage among them takes a fifth of its time.
    gc.disable()
    try:
        with without_native_logs():
            import_module("keras")
    except ImportError as error:
        raise UserError(f"{error}. Install it, or set KERAS_BACKEND to tensorflow or jax.") from None
    finally:
        gc.freeze()
        gc.enable()
    if start:
        start_backend_quietly()
    for name in ("tensorflow", "absl", "huggingface_hub"):
        logging.getLogger(name).setLevel(logging.ERROR)


def start_backend_quietly() -> None:
    """TensorFlow finds its devices and starts its threads at its first operation."""
    import keras

    if keras.backend.backend() == "tensorflow":
        with without_native_logs():
            keras.ops.zeros(1) + 1


@contextmanager
def without_native_logs() -> Iterator[None]:
    """Native code logs before it reads TF_CPP_MIN_LOG_LEVEL, so only the file descriptor can hold it back."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3":
        yield
        return
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


def keep_freed_memory() -> None:
    """A step frees its activations and the next faults them in again. Keep them in one glibc heap of huge pages."""
    # With Keras loaded already, the command is a guest in another program's process.
    if platform.libc_ver()[0] != "glibc" or CORES > MAX_CORES or "keras" in sys.modules:
        return
    libc = ctypes.CDLL(None)
    for option, value in (M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1):
        libc.mallopt(option, value)
    # The advice outlives the block, and its pages take no memory until they are used.
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(HEAP_BYTES)):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(HEAP_BYTES), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def command(module: str, *arguments: object) -> list[str]:
    # -P keeps a stray file in the working folder from shadowing a library.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def environment(**changes: str) -> dict[str, str]:
    """This process's environment, in which the child finds this same copy of the package and shares the GPUs."""
    home = str(Path(__file__).parents[2])
    paths = [os.environ.get("PYTHONPATH"), None if Path(home).name == "site-packages" else home]
    own = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    # Latency is timed on the CPU. JAX's default is still the first platform in the list.
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms:
        own["JAX_PLATFORMS"] = f"{platforms},cpu"
    return {**GROWING_MEMORY, **os.environ, **own, **changes}


@contextmanager
def own_random_state(seed: int | None = None) -> Iterator[None]:
    """Keras seeds initializers and dropout from Python's generator, whose state this restores afterwards."""
    state = random.getstate()
    try:
        if seed is not None:
            random.seed(seed)
        yield
    finally:
        random.setstate(state)
