# SHIM
from keras_resnet.training.own_fit import freeze as freeze
