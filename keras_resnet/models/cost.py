# SHIM
from keras_resnet.models.backbone import Part, parts, total  # noqa: F401
