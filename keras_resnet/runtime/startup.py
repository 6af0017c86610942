"""Set up a command's process, and load the backend without its start-up logging."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from keras_resnet.errors import UserError
from keras_resnet.runtime.processes import GROWING_MEMORY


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
    try:
        with without_native_logs():
            import_module("keras")
    except ImportError as error:
        raise UserError(f"{error}. Install it, or set KERAS_BACKEND to tensorflow or jax.") from None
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
