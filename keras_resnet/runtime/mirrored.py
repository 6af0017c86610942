# SHIM
from keras_resnet.runtime.devices import CompiledReplicas  # noqa: F401
