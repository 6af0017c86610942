# SHIM
from keras_resnet.runtime.processes import own_random_state  # noqa: F401
