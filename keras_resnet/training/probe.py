# SHIM
from keras_resnet.training.head import Probe as Probe
