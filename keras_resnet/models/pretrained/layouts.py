# SHIM
from keras_resnet.models.pretrained.hub import convert  # noqa: F401
