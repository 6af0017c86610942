"""Batch-norm statistics for weights that the moving ones don't describe."""

import keras

from keras_resnet.config.recipe import Recipe
from keras_resnet.data.loader import Loader
from keras_resnet.models.backbone import leaf_layers

# At a momentum of 0.9, the first steps and the initial values take about this long to fade.
SETTLING_STEPS = 100
# A mean of this many batches is as steady as the moving one.
BATCHES = 20


def statistics_lag(recipe: Recipe, step: int) -> bool:
    """True after weight averaging, in mid-schedule and after few steps."""
    unsettled = step < recipe.steps or step < SETTLING_STEPS
    return unsettled or recipe.weight_averaging > 0


def estimate_statistics(model: keras.Model, loader: Loader) -> None:
    """Replace the moving statistics by the plain mean of those of some training batches."""
    momentums = {
        layer: layer.momentum for layer in leaf_layers(model) if isinstance(layer, keras.layers.BatchNormalization)
    }
    # Whole batches, so that the result doesn't depend on the number of hosts.
    recipe, whole = loader.recipe, Loader.of(loader, whole=True)
    # One batch more than an epoch, which leaves out the images that don't fill a batch.
    count = min(BATCHES, recipe.steps_per_epoch + 1)
    for seen, (images, _, _) in enumerate(whole.between(recipe.steps, recipe.steps + count)):
        for layer in momentums:
            layer.momentum = seen / (seen + 1)
        model(images, training=True)
    for layer, momentum in momentums.items():
        layer.momentum = momentum
