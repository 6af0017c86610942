# SHIM
from keras_resnet.search.ranking import Evidence, only_right, paired_test, resample

__all__ = ["Evidence", "only_right", "paired_test", "resample"]
