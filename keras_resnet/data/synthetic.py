# SHIM
from keras_resnet.data.views import sample_images, synthetic_views

__all__ = ["sample_images", "synthetic_views"]
