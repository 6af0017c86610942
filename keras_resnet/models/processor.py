"""What TensorFlow's CPU kernels can do on this processor."""

from functools import cache

from numpy._core._multiarray_umath import __cpu_features__ as features


def onednn_is_on() -> bool:
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def _onednn_computes() -> bool:
    import tensorflow as tf

    return onednn_is_on() and not tf.config.get_visible_devices("GPU")


def stops_at_avx2() -> bool:
    return bool(features.get("AVX2")) and not features.get("AVX512F")


@cache
def single_images_are_slow() -> bool:
    """Without AVX-512, oneDNN convolves a batch of one with variable kernels over 100 times slower than one of two."""
    return stops_at_avx2() and _onednn_computes()


@cache
def bfloat16_is_native() -> bool:
    """Elsewhere oneDNN emulates bfloat16, which is slower than float32."""
    return bool(features.get("AVX512BF16")) and _onednn_computes()
