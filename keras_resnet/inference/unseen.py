"""Which of the images that are to be scored a model has trained on."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from keras_resnet.config.sketch import Sketch
from keras_resnet.console import note
from keras_resnet.data.batches import TrainingBatches
from keras_resnet.data.copies import has_copy_in
from keras_resnet.data.dataset import Split
from keras_resnet.errors import UserError
from keras_resnet.inference.classifier import Classifier
from keras_resnet.inference.run_data import training_images

# How often other data may be taken for a model's training data.
FALSE_ALARM = 1e-4


class OnlyTrainingImages(UserError):
    """No image is left that could give an honest score."""


def trained_on(classifier: Classifier, split: Split, signatures: np.ndarray) -> np.ndarray | None:
    """A mask of the images that the model or its ancestors trained on. None where that can't be known.

    A run knows each image and its copies, by `signatures`. Any other model has only sketches, and so has a run of
    the model that it started from.
    """
    sketches = classifier.interface.trained_on
    if classifier.run and not (known := training_images(classifier.run)).names:
        exact = has_copy_in(signatures, known.signatures)
        rest = _sketched(sketches, split.digests[~exact])
        exact[~exact] = False if rest is None else rest
        return exact
    return _sketched(sketches, split.digests)


def _sketched(sketches: Sequence[Sketch], digests: np.ndarray) -> np.ndarray | None:
    distinct, positions = np.unique(digests, return_inverse=True)
    found = []
    for sketch in sketches if len(distinct) else ():
        matches, chances = np.array(sketch.matches(distinct)).T
        # The binomial tail, from this many matches on.
        if special.bdtrc(int(matches.sum()) - 1, len(matches), chances.mean()) < FALSE_ALARM:
            found.append(matches.astype(bool)[positions])
    return np.any(found, axis=0) if found else None


def to_score(trained: Sequence[np.ndarray | None], count: int, data: object, source: str) -> np.ndarray:
    """A mask of the images that none of the models trained on. `data.train` asks for the training images."""
    seen = np.any([np.zeros(count, bool), *(each for each in trained if each is not None)], axis=0)
    if isinstance(data, TrainingBatches):
        return np.ones(count, bool)
    subject = "One of the models" if len(trained) > 1 else "The model"
    if seen.all():
        raise OnlyTrainingImages(
            f"{subject} was fitted on each of these {count} images of {source}, so any score would be too high. "
            "Give other images, or train with --val-fraction to keep some out. "
            "To score training images on purpose, give kr.dataset(DATA).train in Python."
        )
    if seen.any():
        note(f"{subject} was fitted on this data, so only the other {(~seen).sum()} of its {count} images are scored.")
    return ~seen
