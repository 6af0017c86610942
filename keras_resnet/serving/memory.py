"""Keep an export's memory low, and say so when it runs out."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from keras_resnet.errors import UserError

# For a child process: with a heap for each thread, glibc would not reuse what another thread has freed.
LEAN_ALLOCATOR = {"MALLOC_ARENA_MAX": "1"}
# How Python, NumPy, C++, TensorFlow and XLA put it.
SIGNS = ("MemoryError", "bad_alloc", "ResourceExhausted", "RESOURCE_EXHAUSTED", "Cannot allocate memory")
OUT_OF_MEMORY = "Nothing was exported: memory ran out. ResNet-50 needs 2.7 GB. Free some, or use a larger machine."
# SIGKILL, with which Linux ends a process when memory runs out.
KILLED = -9


def release() -> None:
    """Return freed memory to the system. Graphs hold reference cycles, and glibc keeps what it has once had."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def reporting_exhaustion() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if any(sign in f"{type(error).__name__}: {error}" for sign in SIGNS):
            raise UserError(OUT_OF_MEMORY) from None
        raise


def check_child(status: int, errors: str) -> None:
    if status == KILLED or (status and any(sign in errors for sign in SIGNS)):
        raise UserError(OUT_OF_MEMORY)
