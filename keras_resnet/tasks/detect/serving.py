"""`Detect.answer` in stock TensorFlow ops, for the graph of an export."""

from typing import Any

import tensorflow as tf

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.models.heads import CLASSES, CORNERS
from keras_resnet.tasks.base import Sizes

Tensor = Any


def best_boxes(output: Tensor, min_score: float, iou: float, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's corners, classes and scores after suppression, best first. An empty slot's score is 0."""
    corners, scores = output[..., CORNERS], output[..., CLASSES]
    cells, classes = scores.shape[1:]
    # CombinedNonMaxSuppression orders equal scores in its own way, so each class of each image takes a turn.
    turns = tf.cast(tf.where(tf.reduce_max(scores, 1) > min_score), tf.int32)

    def suppress(turn: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        image, label = turns[turn, 0], turns[turn, 1]
        chosen = tf.image.non_max_suppression(corners[image], scores[image, :, label], most, iou, min_score)
        return turn + 1, tf.concat([kept, (image * cells + chosen) * classes + label], 0)

    _, kept = tf.while_loop(
        lambda turn, _: turn < tf.shape(turns)[0],
        suppress,
        (0, tf.zeros(0, tf.int32)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
    )
    flat = tf.reshape(scores, [-1])
    left = tf.tensor_scatter_nd_update(tf.zeros_like(flat), kept[:, None], tf.gather(flat, kept))
    best, places = tf.math.top_k(tf.reshape(left, [-1, cells * classes]), min(most, cells * classes))
    return tf.gather(corners, places // classes, batch_dims=1), places % classes, best


def in_originals(
    corners: Tensor, classes: Tensor, scores: Tensor, sizes: Sizes, preprocessing: Preprocessing
) -> tuple[Tensor, Tensor, Tensor]:
    """The same in pixels of the pictures, clipped to them. Boxes that lie wholly on the bars leave their slots."""

    def as_corners(values: Tensor) -> Tensor:
        return tf.cast(tf.gather(values, [1, 0, 1, 0], axis=1), tf.float64)[:, None]

    wanted = tf.constant([preprocessing.shape[:2]], tf.int64)
    start, extent = (as_corners(each) / as_corners(wanted) for each in ((wanted - sizes.resized) // 2, sizes.resized))
    inside = tf.clip_by_value((tf.cast(corners, tf.float64) - start) / extent, 0, 1)
    seen = tf.reduce_all(inside[..., 2:] > inside[..., :2], -1)
    scores, order = tf.math.top_k(tf.where(seen, scores, 0.0), scores.shape[1])
    pixels = tf.gather(tf.cast(inside * as_corners(sizes.original), tf.float32), order, batch_dims=1)
    return tf.where(scores[..., None] > 0, pixels, 0.0), tf.gather(classes, order, batch_dims=1), scores
