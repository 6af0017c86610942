# SHIM
from keras_resnet.inference.fitted import _sketched  # noqa: F401
