# SHIM

from keras_resnet.data.targets import CROWD, DIFFICULT, MAX_BOXES, PLAIN, Boxes
from keras_resnet.data.views import placement

__all__ = ["CROWD", "DIFFICULT", "MAX_BOXES", "PLAIN", "Boxes", "placement"]
