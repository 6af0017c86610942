# SHIM
from keras_resnet.training.steps import CropIndices as CropIndices
from keras_resnet.training.steps import ResidentImages as ResidentImages
from keras_resnet.training.steps import fits_on_device as fits_on_device
