# SHIM
from typing import Any

from keras_resnet.data.targets import CROWD, DIFFICULT, MAX_BOXES, PLAIN, Boxes
from keras_resnet.data.views import placement

__all__ = ["CROWD", "DIFFICULT", "MAX_BOXES", "PLAIN", "Boxes", "placement"]


def most_boxes(labels: Any) -> int:
    return max([1, *(len(boxes.classes) for boxes in labels)])
