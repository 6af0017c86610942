# SHIM
from keras_resnet.data.statistics import may_mirror

__all__ = ["may_mirror"]
