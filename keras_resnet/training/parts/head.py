# SHIM
from keras_resnet.training.own_fit import fit_head as fit_head
