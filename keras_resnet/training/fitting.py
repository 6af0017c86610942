# SHIM
from keras_resnet.training.steps import training_model as training_model
