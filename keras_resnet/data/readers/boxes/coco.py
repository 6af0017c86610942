# SHIM
from keras_resnet.data.readers.coco import coco_ids

__all__ = ["coco_ids"]
