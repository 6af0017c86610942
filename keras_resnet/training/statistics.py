"""Batch-norm statistics for weights that the moving ones don't describe."""

from typing import Any

import keras
import numpy as np

from keras_resnet.config.recipe import Recipe
from keras_resnet.config.runtime import Runtime
from keras_resnet.console import working
from keras_resnet.data.loader import Loader
from keras_resnet.models.backbone import leaf_layers
from keras_resnet.training.feeding import fit_steps

# At a momentum of 0.9, the first steps and the initial values take about this long to fade.
SETTLING_STEPS = 100
# A mean of this many batches is as steady as the moving one.
BATCHES = 20


def moving_statistics_are_stale(recipe: Recipe, step: int) -> bool:
    """True after weight averaging, in mid-schedule and after few steps."""
    return step < recipe.steps or step < SETTLING_STEPS or recipe.weight_averaging > 0


@working("Estimating batch-norm statistics")
def estimate_statistics(model: keras.Model, loader: Loader, runtime: Runtime) -> None:
    """Replace the moving statistics by the plain mean of those of some training batches. It resets the optimizer.

    The batches go through the compiled training step, past the schedule's end, where the learning rate is zero. So
    this needs no more memory than training did, and uses the same devices and precision.
    """
    optimizer, recipe = getattr(model.optimizer, "inner_optimizer", model.optimizer), loader.recipe
    for variable in optimizer.variables:
        variable.assign(np.zeros(variable.shape, variable.dtype))
    optimizer.iterations.assign(recipe.steps)
    # `fit` would end by putting the average in the weights' place again.
    optimizer.use_ema = False
    # One batch more than an epoch, which leaves out the images that don't fill a batch.
    count = min(BATCHES, recipe.steps_per_epoch + 1)
    fit_steps(model, loader, range(recipe.steps, recipe.steps + count), runtime, _Averager(count))


class _Averager(keras.callbacks.Callback):
    """From zero, one step leaves a batch's own statistics times (1 - momentum) in the moving ones."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def on_train_begin(self, logs: Any = None) -> None:
        self.sums = [np.zeros(variable.shape) for variable, _ in self._moving()]
        self._assign(self.sums)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for total, (variable, momentum) in zip(self.sums, self._moving(), strict=True):
            total += keras.ops.convert_to_numpy(variable) / (1 - momentum)
        self._assign([total / self.count if batch == self.count - 1 else 0 * total for total in self.sums])

    def _moving(self) -> list[tuple[keras.Variable, float]]:
        norms = [layer for layer in leaf_layers(self.model) if isinstance(layer, keras.layers.BatchNormalization)]
        return [(variable, norm.momentum) for norm in norms for variable in (norm.moving_mean, norm.moving_variance)]

    def _assign(self, values: list[np.ndarray]) -> None:
        for (variable, _), value in zip(self._moving(), values, strict=True):
            variable.assign(value.astype(np.float32))
