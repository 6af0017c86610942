# SHIM
from keras_resnet.runtime.processes import keep_freed_memory  # noqa: F401
