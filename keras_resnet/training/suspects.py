"""Which labels a head disagrees with when it has not seen them, and whether a run's features can tell."""

import csv
from contextlib import suppress

import numpy as np

from keras_resnet.data.dataset import Split
from keras_resnet.data.splitting import related_images
from keras_resnet.errors import UserError
from keras_resnet.inference.run_data import training_images
from keras_resnet.runs import Run, is_run
from keras_resnet.training.probe import Probe
from keras_resnet.training.ridge import RidgeHead


def held_out_logits(probe: Probe, head: RidgeHead, rows: np.ndarray) -> np.ndarray:
    """For all the probe's images, from the head that was fitted on `rows`. None has a say in its own."""
    logits = head.logits(probe.features)
    logits[rows] = head.out_of_fold
    return logits


def has_memorised(source: str | None, images: Split) -> bool:
    """Whether these weights are a run's whose layers, or an ancestor's, were trained on any of the images.

    Such layers put a mislabelled image among its wrong class, and leaving it out of the head's fit can't undo that.
    """
    seen = set()
    with suppress(UserError):
        while source and source not in seen and is_run(source):
            seen.add(source)
            run = Run.open(source)
            if _trained_layers(run):
                return bool(related_images(images, training_images(run, head=False))[1].any())
            source = run.record.settings.weights
    return False


def _trained_layers(run: Run) -> bool:
    """False where only the head is known to have been fitted."""
    head = run.record.settings.recipe.phases[0]
    if head.method != "probe" or run.metrics.get("out_of_fold"):
        return head.method != "probe"
    with suppress(OSError), (run.folder / "history.csv").open(encoding="utf-8", newline="") as file:
        return any(row.get("phase") != head.name for row in csv.DictReader(file))
    return True
