# SHIM
from keras_resnet.runtime.hardware import BACKENDS, DEVICE_FILES, REASON, VERBOSE, has_nvidia_card, refuse_cpu_fallback  # noqa: F401
