# SHIM
from keras_resnet.training.dataset import dataset as dataset
