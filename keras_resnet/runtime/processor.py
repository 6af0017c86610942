# SHIM
from typing import Any

from keras_resnet.runtime.processes import CORES  # noqa: F401


def __getattr__(name: str) -> Any:  # SHIM: bfloat16_is_native, instruction_sets and single_images_are_slow
    from keras_resnet.runtime import hardware

    return getattr(hardware, name)
