"""Whether fine-tuning has helped, by the validation loss after calibration."""

import numpy as np

from keras_resnet.console import note
from keras_resnet.data.labels import balancing_weights, class_counts
from keras_resnet.tasks import ImageLevel

TEMPERATURES = np.geomspace(1 / 16, 16, 65)
# A phase is kept if validation loss falls by this many nats.
LEAST_GAIN = 0.002
# Its name in the log and the history.
DECIDING_LOSS = "val_calibrated_loss"


def calibrated_loss(
    task: ImageLevel, probabilities: np.ndarray, labels: np.ndarray, balanced: bool
) -> tuple[float, float]:
    """The loss at the best temperature, which forgives label smoothing, and that temperature."""
    logits, targets = task.logits(probabilities), task.targets(labels)
    weights = balancing_weights(targets, class_counts(labels, len(task.class_names))) if balanced else 1
    losses = [(weights * task.losses(task.activate(logits / t), targets)).mean() for t in TEMPERATURES]
    return float(min(losses)), float(TEMPERATURES[np.argmin(losses)])


def has_improved(before: float, after: float) -> bool:
    """Also says so."""
    return _announced(before - after > LEAST_GAIN, DECIDING_LOSS, before, after)


def has_risen(name: str, before: float, after: float) -> bool:
    """For a score that decides in place of the loss. Also says so."""
    return _announced(after > before, name, before, after)


def _announced(kept: bool, name: str, before: float, after: float) -> bool:
    change = f"{name} ({before:.4f} to {after:.4f})"
    note(f"Fine-tuning improved {change}." if kept else f"Fine-tuning did not improve {change}, so it is discarded.")
    return kept
