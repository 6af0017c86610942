# SHIM
from keras_resnet.models.losses import BOX_WEIGHT, CELLS_PER_BOX, DetectionLoss, OVERLAP_POWER, PROBABILITY_POWER, TINY  # noqa: F401, I001
