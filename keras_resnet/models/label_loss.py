# SHIM
from keras_resnet.models.losses import MaskedBinaryCrossentropy, sure_accuracy  # noqa: F401
