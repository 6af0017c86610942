# SHIM
from keras_resnet.data.cache import TemporaryFolder

__all__ = ["TemporaryFolder"]
