"""Load the backend for a command, without its start-up chatter."""

import logging
import os
import sys
import tempfile

from keras_resnet.errors import UserError


def load_backend_quietly() -> None:
    """Set TF_CPP_MIN_LOG_LEVEL yourself to see everything."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3" or "keras" in sys.modules:
        return
    # Native code logs before it reads that variable, so only the file descriptor can hold it back.
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            import keras

            if keras.backend.backend() == "tensorflow":
                keras.ops.zeros(1) + 1
        except ImportError as error:
            raise UserError(f"{error}. Install it, or set KERAS_BACKEND to tensorflow or jax.") from None
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
    for name in ("tensorflow", "absl", "huggingface_hub"):
        logging.getLogger(name).setLevel(logging.ERROR)
