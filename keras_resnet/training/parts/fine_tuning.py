# SHIM
from keras_resnet.training.own_fit import FineTuning as FineTuning
