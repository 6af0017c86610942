"""What TensorFlow's CPU kernels can do on this processor."""

from functools import cache
from pathlib import Path

import joblib

from keras_resnet.runtime import private

# Unlike `os.cpu_count`, this respects a container's quota and the process's affinity.
CORES = joblib.cpu_count()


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
