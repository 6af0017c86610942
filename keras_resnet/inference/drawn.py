# SHIM
from keras_resnet.inference.pictures import draw_boxes as draw  # noqa: F401
