# SHIM
from keras_resnet.inference.fitted import run_data, training_images  # noqa: F401
