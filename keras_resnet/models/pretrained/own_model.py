# SHIM
from keras_resnet.models.pretrained.sources import weights_of  # noqa: F401
