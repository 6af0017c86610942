# SHIM
from keras_resnet.models.pretrained.weights import grown, moved, removable_blocks, with_channels, without_blocks  # noqa: F401
