# SHIM
from keras_resnet.inference.frozen import freeze  # noqa: F401
