"""Tune glibc's allocator for training on a CPU. Only a process that the package owns may call this."""

import ctypes
import mmap
import platform
import sys

from keras_resnet.runtime.processor import CORES

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
HEAP_BYTES = 2**31 - 2**24
# Beyond this, threads would wait for the one heap's lock.
MAX_CORES = 8


def keep_freed_memory() -> None:
    """A step frees its activations and the next one faults them in again. Keep them in one heap of huge pages."""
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
