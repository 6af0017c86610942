# SHIM
from keras_resnet.models.heads import CENTRE, CLASSES, CORNERS, detection_head  # noqa: F401
from keras_resnet.models.introspection import is_detector  # noqa: F401
