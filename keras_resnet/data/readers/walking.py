# SHIM
from keras_resnet.data.readers.paths import files_under, is_image

__all__ = ["files_under", "is_image"]
