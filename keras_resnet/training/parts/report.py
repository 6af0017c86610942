# SHIM
from keras_resnet.training.report import Report as Report
