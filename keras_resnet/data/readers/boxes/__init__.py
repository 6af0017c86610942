"""Boxes as labelling tools write them: Pascal VOC, COCO, YOLO, labelme and CSV."""
