"""Decide from the pixels whether training images may be mirrored."""

import numpy as np

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.boxes import Boxes
from keras_resnet.data.dataset import Split
from keras_resnet.data.decoded import centre_views
from keras_resnet.data.labels import images_by_class
from keras_resnet.data.views import resample

IMAGES_PER_CLASS, MAX_CLASSES, LEAST_IMAGES = 60, 50, 10
DIRECTIONS = 8
# A class is one-sided if this share of its images lean the way of the others, beyond chance by this z-score.
AGREEMENT, SIGNIFICANCE = 0.75, 3
# The share of one-sided classes that rules mirroring out. Among photos, a few are common, such as printed packets.
ONE_SIDED_SMALL, ONE_SIDED_LARGE = 0.2, 0.5


def may_mirror(train: Split, *, large: bool) -> bool:
    """No, where many classes differ from their mirror images, as digits, letters and arrows do."""
    if isinstance(train.labels[0], Boxes):
        train = _objects(train.sample(MAX_CLASSES * LEAST_IMAGES))
    small = Preprocessing(height=32, width=32, channels=1)
    classes = [rows for rows in images_by_class(train.labels).values() if len(rows) >= LEAST_IMAGES]
    judged = np.random.default_rng(0).permutation(len(classes))[:MAX_CLASSES]
    samples = (train.take(classes[index]).sample(IMAGES_PER_CLASS) for index in judged)
    by_class = [_asymmetries(centre_views(sample, small)[0][..., 0]) for sample in samples]
    if len(by_class) < 2:
        # With too few images to tell, small ones are more often writing than photos.
        return large
    # A lean that all classes of photos share, such as leaves laid out one way, tells none from another.
    shared = np.median([each.mean(0) for each in by_class], 0) if large else 0
    one_sided = [_is_one_sided(each) and _is_one_sided(each - shared) for each in by_class]
    return bool(np.mean(one_sided) < (ONE_SIDED_LARGE if large else ONE_SIDED_SMALL))


def _objects(split: Split) -> Split:
    """Each box as an image of its class."""
    crops, labels = [], []
    for index, boxes in enumerate(split.labels):
        image = split.image(index)
        corners = boxes.corners * np.tile(image.shape[1::-1], 2)
        for box, label in zip(corners[:LEAST_IMAGES].tolist(), boxes.classes, strict=False):
            crops.append(resample(image, 32, 32, Preprocessing(height=32, width=32, channels=1), tuple(box)))
            labels.append(label)
    return Split.whole(crops, labels, [""] * len(crops), [""] * len(crops))


def _asymmetries(images: np.ndarray) -> np.ndarray:
    differences = _edge_histograms(images) - _edge_histograms(images[:, :, ::-1])
    return differences / (np.linalg.norm(differences, axis=1, keepdims=True) + 1e-3)


def _is_one_sided(asymmetries: np.ndarray) -> bool:
    """If mirror images were as likely as originals, the asymmetries would point in no common direction."""
    products = asymmetries @ asymmetries.T
    np.fill_diagonal(products, 0)
    beyond_chance = products.sum() > SIGNIFICANCE * np.sqrt(2 * (products**2).sum())
    return bool(beyond_chance and (products.sum(1) > 0).mean() >= AGREEMENT)


def _edge_histograms(images: np.ndarray) -> np.ndarray:
    """Edge strength by direction, in grids of 1, 2 and 4 cells a side. Light on dark counts as dark on light."""
    down, across = np.gradient(images.astype(np.float32), axis=(1, 2))
    angles = np.arctan2(down, across)[..., None] - np.pi * np.arange(DIRECTIONS) / DIRECTIONS
    edges = np.hypot(down, across)[..., None] * np.cos(angles) ** 8
    grids = [edges.reshape(len(images), n, 32 // n, n, 32 // n, -1).sum((2, 4)) for n in (1, 2, 4)]
    return np.sqrt(np.hstack([grid.reshape(len(images), -1) for grid in grids]) / (edges.sum((1, 2, 3))[:, None] + 1))
