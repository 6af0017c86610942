# SHIM
from keras_resnet.training.plan import with_weights_on_disk as with_weights_on_disk
