"""Boxes as labelling tools write them: Pascal VOC, COCO and YOLO."""
