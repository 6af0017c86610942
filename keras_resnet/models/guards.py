# SHIM
from keras_resnet.models.own_fit import DIVIDED, check_input_scale  # noqa: F401
