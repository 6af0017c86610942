# SHIM
from keras_resnet.training.own_fit import optimizer as optimizer
from keras_resnet.training.own_fit import schedule as schedule
