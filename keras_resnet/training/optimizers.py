"""The recipes' optimizers and learning-rate schedule."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_resnet.config.recipe import Recipe
from keras_resnet.models.backbone import Stages
from keras_resnet.runtime.private import UpdatesTogether, slot_index

register = keras.saving.register_keras_serializable("keras_resnet")


@register
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """Zero after the last step."""

    def __init__(self, recipe: Recipe | dict[str, Any]) -> None:
        self.recipe = Recipe.model_validate(recipe)

    def get_config(self) -> dict[str, Any]:
        return {"recipe": self.recipe.model_dump(mode="json")}

    def __call__(self, step: Any) -> Any:
        recipe, step = self.recipe, ops.cast(step, "float32")
        if recipe.cuts is None:
            rising = (step + 1) / (recipe.warmup_steps + 1)
            falling = (recipe.steps - step) / (recipe.steps - recipe.warmup_steps)
            return recipe.learning_rate * ops.maximum(ops.minimum(rising, falling), 0)
        tenths = ops.cast(step < recipe.warmup_steps, "float32")
        for cut in recipe.cuts:
            tenths += ops.cast(step >= cut, "float32")
        return recipe.learning_rate * ops.power(0.1, tenths) * ops.cast(step < recipe.steps, "float32")


@register
class PaperSGD(keras.optimizers.SGD):
    """Decay joins the gradient before momentum. Keras's `weight_decay` bypasses momentum, and is a tenth as strong."""

    def __init__(self, coupled_decay: float, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(momentum=momentum, **kwargs)
        self.coupled_decay = coupled_decay

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "coupled_decay": self.coupled_decay}

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        super().update_step(gradient + self.coupled_decay * ops.convert_to_tensor(variable), variable, learning_rate)


@register
class ConvMuon(UpdatesTogether, keras.optimizers.Optimizer):
    """Muon on convolution kernels, which Keras's own Muon leaves to Adam, and Nesterov momentum on the rest.

    The `backbone_layers` get the share `backbone_rate` of the rate. Their kernels' steps are also in proportion to
    their size, which differs tenfold between sets of pretrained weights.
    """

    MOMENTUM = 0.85
    # The rate of batch-norm and dense weights, in units of the kernels' rate.
    OTHER_RATE, DENSE_INPUTS = 4.0, 64
    # Jordan et al.'s quintic, which drives every singular value towards one in few steps.
    QUINTIC = (3.4445, -4.7750, 2.0315)
    ITERATIONS = 3

    def __init__(
        self,
        kernel_decay: float,
        product_dtype: str = "float32",
        backbone_layers: Sequence[str] = (),
        backbone_rate: float = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_decay, self.product_dtype = kernel_decay, product_dtype
        self.backbone_layers, self.backbone_rate = tuple(backbone_layers), backbone_rate

    def get_config(self) -> dict[str, Any]:
        own = {"kernel_decay": self.kernel_decay, "product_dtype": self.product_dtype}
        return (
            super().get_config()
            | own
            | {"backbone_layers": list(self.backbone_layers), "backbone_rate": self.backbone_rate}
        )

    def build(self, variables: list[Any]) -> None:
        if not self.built:
            super().build(variables)
            self.momentums = self.add_optimizer_variables(variables, "momentum")
            self.in_backbone = tuple(not set(self.backbone_layers).isdisjoint(v.path.split("/")) for v in variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.update_together([gradient], [variable], learning_rate)

    def update_together(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        """Kernels of one shape are orthogonalised as one batch."""
        by_shape: dict[tuple[int, ...], list[tuple[Any, Any]]] = {}
        for gradient, variable in zip(gradients, variables, strict=True):
            momentum = self.momentums[slot_index(self, variable)]
            velocity = self.MOMENTUM * ops.convert_to_tensor(momentum) + gradient
            self.assign(momentum, velocity)
            direction = gradient + self.MOMENTUM * velocity
            if len(variable.shape) == 4:
                by_shape.setdefault(tuple(variable.shape), []).append((variable, direction))
            else:
                # A dense layer's curvature grows with its inputs, and so its rate must fall.
                fan_in = variable.shape[0] if len(variable.shape) == 2 else 1
                share = self.backbone_rate if self.in_backbone[slot_index(self, variable)] else 1
                share *= self.OTHER_RATE * min(1, self.DENSE_INPUTS / fan_in)
                self.assign_sub(variable, learning_rate * share * direction)
        for group in by_shape.values():
            steps = ops.unstack(self._orthogonalised(ops.stack([direction for _, direction in group])))
            for (kernel, _), step in zip(group, steps, strict=True):
                values, rate = ops.convert_to_tensor(kernel), learning_rate
                if self.in_backbone[slot_index(self, kernel)]:
                    filter_length = ops.sqrt(ops.sum(values * values) / kernel.shape[-1])
                    rate, step = rate * self.backbone_rate, step * filter_length
                self.assign_sub(kernel, rate * (step + self.kernel_decay * values))

    def _orthogonalised(self, kernels: Any) -> Any:
        fan_in, filters = math.prod(kernels.shape[1:-1]), kernels.shape[-1]
        x = ops.reshape(kernels, (-1, fan_in, filters))
        x = ops.cast(x / (ops.sqrt(ops.sum(x * x, (1, 2), keepdims=True)) + 1e-7), self.product_dtype)
        a, b, c = self.QUINTIC
        for _ in range(self.ITERATIONS):
            gram = ops.swapaxes(x, 1, 2) @ x if fan_in >= filters else x @ ops.swapaxes(x, 1, 2)
            polynomial = b * gram + c * (gram @ gram)
            x = a * x + (x @ polynomial if fan_in >= filters else polynomial @ x)
        return ops.reshape(ops.cast(x, "float32"), kernels.shape) * math.sqrt(max(1, filters / fan_in))


def make_optimizer(
    recipe: Recipe, precision: str = "float32", network: keras.Model | None = None
) -> keras.optimizers.Optimizer:
    shared: dict[str, Any] = {"learning_rate": Schedule(recipe)}
    if recipe.weight_averaging:
        shared |= {"use_ema": True, "ema_momentum": recipe.weight_averaging}
    if recipe.optimizer == "adamw":
        return keras.optimizers.AdamW(weight_decay=recipe.weight_decay, **shared)
    if recipe.optimizer == "sgd":
        return PaperSGD(recipe.weight_decay, **shared)
    if network and recipe.backbone_rate:
        pretrained = [layer.name for stage in Stages(network) for layer in stage.layers if layer.weights]
        shared |= {"backbone_layers": pretrained, "backbone_rate": recipe.backbone_rate}
    return ConvMuon(recipe.weight_decay, precision.removeprefix("mixed_"), **shared)
