"""Batch-norm statistics for weights that the moving ones don't describe."""

import keras

from keras_resnet.config.recipe import Recipe
from keras_resnet.training.batches import AugmentedBatches, Batches

# At a momentum of 0.9, the first steps and the initial values take about this long to fade.
SETTLING_STEPS = 100
# A mean of this many batches is as steady as the moving one.
BATCHES = 20


def statistics_lag(recipe: Recipe, step: int) -> bool:
    """True after weight averaging, in mid-schedule and after few steps. Fine-tuning leaves batch norm frozen."""
    unsettled = step < recipe.steps or step < SETTLING_STEPS
    return (unsettled or recipe.weight_averaging > 0) and recipe.name != "finetune"


def estimate_statistics(model: keras.Model, batches: Batches) -> None:
    """Replace the moving statistics by the plain mean of those of some training batches."""
    momentums = {layer: layer.momentum for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)}
    # Whole batches, so that the result doesn't depend on the number of hosts.
    recipe, whole = batches.recipe, AugmentedBatches(batches.split, batches.classes, batches.plan)
    # One batch more than an epoch, which leaves out the images that don't fill a batch.
    count = min(BATCHES, recipe.steps_per_epoch + 1)
    for seen, (images, _, _) in enumerate(whole.between(recipe.steps, recipe.steps + count)):
        for layer in momentums:
            layer.momentum = seen / (seen + 1)
        model(images, training=True)
    for layer, momentum in momentums.items():
        layer.momentum = momentum
