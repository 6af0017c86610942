"""`kr.optimizer` and `kr.schedule`: those of a recipe, for a model of the user's."""

from collections.abc import Sized
from typing import Literal

import keras

from keras_resnet.config.recipe import Recipe, resolve_recipe
from keras_resnet.config.settings import RecipeOptions
from keras_resnet.errors import UserError
from keras_resnet.models.backbone import Stages
from keras_resnet.models.pretrained.weights import Weights, tensors_of
from keras_resnet.models.record import networks_in, record_of
from keras_resnet.runtime.loss_scaling import loss_scaled
from keras_resnet.training.optimizers import Schedule, make_optimizer

RecipeName = Literal["finetune", "fast", "paper", "detect"]


def optimizer(
    recipe: RecipeName,
    model: keras.Model,
    batches: Sized | int,
    *,
    epochs: int,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
) -> keras.optimizers.Optimizer:
    """A recipe's optimizer with its schedule, and with loss scaling if the network is float16.

    Args:
        recipe: "finetune" is AdamW at a rate that fits the network's weights, "fast" is Muon, and "paper" is SGD.
            "detect" is Muon, with a lower rate for a backbone that is partly frozen, as a pretrained one is.
        model: from a builder, or your own model with one inside.
        batches: the training data set, such as `data.train`, or the number of steps in an epoch.
        epochs: as given to `fit`. After them the learning rate is zero.
        learning_rate: the peak, in place of the recipe's.
        weight_decay: in the terms of the recipe's optimizer.
    """
    resolved = _recipe(recipe, model, batches, epochs, learning_rate, weight_decay)
    precision = networks_in(model)[0].dtype_policy.name
    made = make_optimizer(resolved, precision, networks_in(model)[0])
    return loss_scaled(made) if precision == "mixed_float16" else made


def schedule(
    recipe: RecipeName, model: keras.Model, batches: Sized | int, *, epochs: int, learning_rate: float | None = None
) -> Schedule:
    """A recipe's learning-rate schedule, for any Keras optimizer. The arguments are those of `optimizer`."""
    return Schedule(_recipe(recipe, model, batches, epochs, learning_rate, None))


def _recipe(
    name: RecipeName, model: keras.Model, batches: Sized | int, epochs: int, rate: float | None, decay: float | None
) -> Recipe:
    options = RecipeOptions.of(
        {"recipe": name, "epochs": epochs, "batch_size": 1, "learning_rate": rate, "weight_decay": decay}
    )
    network = next(iter(networks_in(model)), None)
    if network is None or (record := record_of(network)) is None:
        raise UserError("A recipe follows from the network, and the model holds none from kr.ResNet or its relatives.")
    try:
        steps = batches if isinstance(batches, int) else len(batches)
    except TypeError:
        steps = 0
    if steps < 1:
        raise UserError("Give the training batches, such as data.train, or the number of steps in an epoch.")
    scale = Weights(record, tensors=tensors_of(network)).kernel_scale
    if name == "detect" and all(layer.trainable for layer in Stages(network)[0].layers):
        scale = 0
    # With batches of one, a recipe's images are its steps.
    return resolve_recipe(
        options.recipe or name,
        options,
        record.architecture,
        images=steps,
        side=record.preprocessing.side,
        flip=False,
        kernel_scale=scale,
    )
