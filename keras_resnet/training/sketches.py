"""What a run's model, and so its export, records of the images that it was fitted on."""

from keras_resnet.config.sketch import Sketch, joined
from keras_resnet.training.job import Job, same_classifier


def sketches_of(job: Job, *, out_of_fold: bool) -> tuple[Sketch, ...]:
    """`out_of_fold` says that the head was fitted on the validation images too."""
    splits, parent = job.data.splits, job.weights.record
    train, val = splits["train"].digests, splits["val"].digests if "val" in splits else ()
    descends = job.plan.recipe.phases[0].method != "probe"
    keeps_head = job.plan.carries_head or (descends and same_classifier(job.weights, job.data))
    own = [Sketch.of_images(train, val)]
    if out_of_fold:
        own.append(Sketch.of_images([*train, *val], head_only=True))
    return joined(parent.trained_on if keeps_head else parent.body_trained_on, own)
