"""The losses that Keras lacks: for unsure labels, and for boxes. Every shape is static, so XLA compiles each once."""

from typing import Any

import keras
from keras import ops

from keras_resnet.models.heads import CENTRE, CLASSES, CORNERS
from keras_resnet.models.layers import register

# Task-aligned assignment (Feng et al. 2021): a box goes to the cells that rank best by probability and overlap.
CELLS_PER_BOX, PROBABILITY_POWER, OVERLAP_POWER = 10, 0.5, 4
BOX_WEIGHT = 3
TINY = 1e-12


@register
class MaskedBinaryCrossentropy(keras.losses.Loss):
    """Keras's binary cross-entropy, except that a target of -1, for "unsure", adds no loss and no gradient."""

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0,
        name: str = "masked_binary_crossentropy",
        **options: Any,
    ) -> None:
        super().__init__(name=name, **{"dtype": "float32", **options})
        self.from_logits, self.label_smoothing = from_logits, label_smoothing

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits, "label_smoothing": self.label_smoothing}

    def call(self, y_true: Any, y_pred: Any) -> Any:
        smoothed = ops.maximum(y_true, 0) * (1 - self.label_smoothing) + self.label_smoothing / 2
        losses = ops.binary_crossentropy(smoothed, y_pred, from_logits=self.from_logits)
        return ops.mean(ops.where(y_true < 0, 0.0, losses), -1)


@register
def sure_accuracy(y_true: Any, y_pred: Any) -> Any:
    """Binary accuracy over the labels that are not unsure."""
    sure = ops.cast(y_true >= 0, "float32")
    right = ops.cast(ops.equal(y_true > 0.5, y_pred > 0.5), "float32")
    return ops.sum(right * sure, -1) / ops.maximum(ops.sum(sure, -1), 1)


@register
class DetectionLoss(keras.losses.Loss):
    """Quality focal loss on each cell's classes, and generalised IoU on the boxes of the cells that were assigned one.

    Targets are those of `kr.dataset`, of shape (N, slots, 6): left, top, right and bottom as fractions of the input,
    the class, and 1 for a box, 0 for an empty slot or -1 for a region to ignore.
    """

    def __init__(self, from_logits: bool = False, name: str = "detection_loss", **options: Any) -> None:
        super().__init__(name=name, **{"dtype": "float32", **options})
        self.from_logits = from_logits

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits}

    def call(self, targets: Any, cells: Any) -> Any:
        logits = cells[..., CLASSES]
        if not self.from_logits:
            logits = ops.log(logits + TINY) - ops.log(1 - logits + 1e-7)
        probabilities = ops.sigmoid(logits)
        quality, boxes, counted = map(
            ops.stop_gradient, _assign(targets, *map(ops.stop_gradient, (cells, probabilities)))
        )
        entropy = ops.softplus(logits) - quality * logits
        class_loss = ops.sum(counted * ops.square(quality - probabilities) * entropy, (1, 2))
        weights = ops.sum(quality, 2)
        box_loss = ops.sum(weights * (1 - _generalised_iou(cells[..., CORNERS], boxes)), 1)
        # By the batch's mean, so that an image with no box doesn't outweigh the others.
        return (class_loss + BOX_WEIGHT * box_loss) / ops.maximum(ops.mean(ops.sum(weights, 1)), 1)


def _assign(targets: Any, cells: Any, probabilities: Any) -> tuple[Any, Any, Any]:
    """For each cell: its wanted score for each class, its box, and which of its classes count in the loss."""
    classes = ops.one_hot(ops.cast(targets[..., 4], "int32"), probabilities.shape[-1], dtype="float32")
    # From here on, axes are (image, slot, cell).
    left, top, right, bottom, _, kind = (targets[..., n, None] for n in range(6))
    x, y = (cells[:, None, :, n] for n in range(CENTRE.start, CENTRE.stop))
    inside = (x > left) & (x < right) & (y > top) & (y < bottom)
    distance = ops.square(x - (left + right) / 2) + ops.square(y - (top + bottom) / 2)
    # A box smaller than a cell may hold no centre.
    candidate = (inside | (distance <= ops.min(distance, 2, keepdims=True))) & (kind > 0)

    shared, union = _areas([left, top, right, bottom], [cells[:, None, :, n] for n in range(4)])
    overlap = ops.cast(candidate, "float32") * shared / union
    alignment = ops.matmul(classes, ops.swapaxes(probabilities, 1, 2)) ** PROBABILITY_POWER * overlap**OVERLAP_POWER
    least = ops.top_k(alignment, min(CELLS_PER_BOX, alignment.shape[2]))[0][..., -1:]
    overlap = ops.where((alignment >= least) & (alignment > 0), overlap, 0)
    # A cell that several boxes want takes the one that it overlaps most.
    owned = ops.one_hot(ops.argmax(overlap, 1), ops.shape(targets)[1], axis=1, dtype="float32") * ops.sign(overlap)
    alignment, overlap = alignment * owned, overlap * owned
    wanted = alignment / ops.maximum(ops.max(alignment, 2, keepdims=True), 1e-30) * ops.max(overlap, 2, keepdims=True)

    def for_cells(by_slot: Any, values: Any) -> Any:
        return ops.matmul(ops.swapaxes(ops.cast(by_slot, "float32"), 1, 2), values)

    quality = for_cells(wanted, classes)
    counted = (for_cells(inside & (kind < 0), classes) <= 0) | (quality > 0)
    return quality, for_cells(owned, targets[..., CORNERS]), ops.cast(counted, "float32")


def _areas(one: list[Any], other: list[Any]) -> tuple[Any, Any]:
    """The intersection and the union of boxes, each given as its left, top, right and bottom."""
    width, height = (ops.relu(ops.minimum(one[n + 2], other[n + 2]) - ops.maximum(one[n], other[n])) for n in (0, 1))
    both = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    return width * height, both - width * height + TINY


def _generalised_iou(predicted: Any, wanted: Any) -> Any:
    one, other = (ops.unstack(boxes, axis=2) for boxes in (predicted, wanted))
    shared, union = _areas(one, other)
    width, height = (ops.maximum(one[n + 2], other[n + 2]) - ops.minimum(one[n], other[n]) for n in (0, 1))
    return shared / union - 1 + union / (width * height + TINY)
