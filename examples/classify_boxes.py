"""Classify boxes in a photo as Faster R-CNN does: early stages once per photo, the last stage once per box.

python examples/classify_boxes.py photo.jpg 40,30,260,250 300,10,500,220
"""

import sys
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

import keras_resnet as kr

STRIDE, REGION = 16, 14


def classify_boxes(photo: np.ndarray, boxes: Sequence[Sequence[float]]) -> list[tuple[str, float]]:
    """Each box is left, top, right and bottom, in pixels. Boxes of about 150 to 350 pixels suit the weights best."""
    classifier = kr.load("timm/resnet18.a1_in1k")
    shared, per_region = kr.detection_split(classifier.model)
    features = shared(photo[None].astype("float32"))
    left, top, right, bottom = np.array(boxes, "float32").T / STRIDE
    corners = np.stack([top, left, bottom - 1, right - 1], 1) / (np.tile(features.shape[1:3], 2) - 1)
    regions = tf.image.crop_and_resize(features, corners.clip(0, 1), [0] * len(boxes), (REGION, REGION))
    return [(classifier.class_names[row.argmax()], float(row.max())) for row in np.asarray(per_region(regions))]


if __name__ == "__main__":
    path, *texts = sys.argv[1:]
    pixels = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
    found = classify_boxes(pixels, [[float(number) for number in text.split(",")] for text in texts])
    for text, (name, score) in zip(texts, found, strict=True):
        print(f"{text}: {name} {score:.1%}")
