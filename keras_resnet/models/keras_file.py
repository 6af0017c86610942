# SHIM
from keras_resnet.models.pretrained.sources import is_keras_file, read_keras_file  # noqa: F401
