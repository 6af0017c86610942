# SHIM
from keras_resnet.inference.predictor import pooled_features, predict_quickly  # noqa: F401
