# SHIM

from keras_resnet.data.targets import (
    UNSURE,
    balancing_weights,
    class_counts,
    classes_in,
    multi_hot,
    only,
    renumbered,
    unsure_classes_in,
)
from keras_resnet.data.targets import Labels as PartlyKnown
from keras_resnet.data.targets import as_targets as as_labels

__all__ = [
    "UNSURE",
    "PartlyKnown",
    "as_labels",
    "balancing_weights",
    "class_counts",
    "classes_in",
    "multi_hot",
    "only",
    "renumbered",
    "unsure_classes_in",
]
