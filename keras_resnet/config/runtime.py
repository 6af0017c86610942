# SHIM
from keras_resnet.config.stored import Runtime as Runtime
