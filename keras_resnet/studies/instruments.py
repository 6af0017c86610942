"""Clones of a model that share its weights, and let a study switch blocks off or measure layers."""

from collections.abc import Callable, Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.config.architecture import Architecture
from keras_resnet.inference.classifier import run_batch
from keras_resnet.models.backbone import leaf_layers
from keras_resnet.models.heads import LOGITS
from keras_resnet.models.names import Place, layer_name, places
from keras_resnet.tasks import ImageLabels


def _clone(model: keras.Model, replace: Callable[[keras.Layer], keras.Layer]) -> keras.Model:
    """The model up to its logits, with each layer passed through `replace`."""
    logits = keras.Model(model.input, model.get_layer(LOGITS).output)
    return keras.models.clone_model(logits, clone_function=replace, recursive=True)


class _Gate(keras.layers.Layer):
    """A block's addition, with switches: the branch's output, the branch's gradient, and the shortcut's gradient."""

    def build(self, input_shape: Any) -> None:
        self.switches = self.add_weight((3,), "ones", trainable=False, name="switches")

    def call(self, inputs: Any) -> Any:
        branch, shortcut = inputs
        return self.switches[0] * _scale_gradient(branch, self.switches[1]) + _scale_gradient(
            shortcut, self.switches[2]
        )


def _scale_gradient(x: Any, factor: Any) -> Any:
    """The same values, whose gradient is multiplied by `factor`."""
    constant = ops.stop_gradient(x)
    return constant + factor * (x - constant)


class GatedModel:
    """One compiled model for every choice of blocks."""

    def __init__(self, model: keras.Model, architecture: Architecture, task: ImageLabels) -> None:
        self.task, self.gates = task, {place: _Gate(name=layer_name(place, "add")) for place in places(architecture)}
        by_name = {gate.name: gate for gate in self.gates.values()}
        self.model = _clone(model, lambda layer: by_name.get(layer.name, layer))
        self.input_gradient = gradient_function(self.model, task, of_weights=False)

    def without(self, dropped: Collection[Place], images: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Error and loss with the branches of some blocks switched off."""
        for place, gate in self.gates.items():
            gate.switches.assign([float(place not in dropped), 1, 1])
        logits = np.concatenate([run_batch(self.model, images[at : at + 32], 32) for at in range(0, len(images), 32)])
        scored = self.task.activate(logits), targets
        return {"error": float((~self.task.hits(*scored)).mean()), "loss": float(self.task.losses(*scored).mean())}

    def path_gradient(self, through: Collection[Place], images: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The input's gradient along one path: the branches of these blocks, and the shortcuts of the rest."""
        for place, gate in self.gates.items():
            gate.switches.assign([1, float(place in through), float(place not in through)])
        return self.input_gradient(images, targets)[0]


def gradient_function(
    model: keras.Model, task: ImageLabels, *, of_weights: bool
) -> Callable[[Any, Any], list[np.ndarray]]:
    """The loss's gradient for the input, or for each trainable weight, of a model that gives logits."""
    loss = task.training_loss()["loss"]
    if keras.backend.backend() == "jax":
        import jax

        def stateless(inputs: Any, weights: Any, others: Any, targets: Any) -> Any:
            return loss(targets, model.stateless_call(weights, others, inputs[0])[0])

        compiled = jax.jit(jax.grad(stateless, int(of_weights)))

        def gradients(images: Any, targets: Any) -> Any:
            state = ([v.value for v in each] for each in (model.trainable_variables, model.non_trainable_variables))
            return compiled([images], *state, targets)
    else:
        import tensorflow as tf

        @tf.function(autograph=False)
        def gradients(images: Any, targets: Any) -> Any:
            with tf.GradientTape(watch_accessed_variables=of_weights) as tape:
                tape.watch(images)
                value = loss(targets, model(images))
            return tape.gradient(value, model.trainable_variables if of_weights else [images])

    return lambda images, targets: [np.asarray(each) for each in gradients(images.astype(np.float32), targets)]


class _DeviationProbe(keras.layers.Layer):
    def __init__(self, inner: keras.Layer) -> None:
        super().__init__(name=f"{inner.name}_watched")
        self.inner = inner
        self.deviation = self.add_weight((), "zeros", trainable=False, name="deviation")

    def compute_output_spec(self, inputs: Any) -> Any:
        return self.inner.compute_output_spec(inputs)

    def call(self, inputs: Any) -> Any:
        outputs = self.inner(inputs)
        self.deviation.assign(ops.std(outputs))
        return outputs


def layer_responses(
    model: keras.Model, task: ImageLabels, images: np.ndarray, targets: np.ndarray
) -> list[dict[str, Any]]:
    """For each 3x3 layer: its output's deviation after batch norm, before any ReLU or addition; its gradient's norm."""
    layers = {layer.name: layer for layer in leaf_layers(model)}
    convs = [each for each in layers.values() if isinstance(each, keras.layers.Conv2D) and each.kernel_size == (3, 3)]
    # In v2, no batch norm follows a branch's last convolution.
    norm_of = {id(each.input): each for each in layers.values() if isinstance(each, keras.layers.BatchNormalization)}
    ends = [norm_of.get(id(conv.output), conv) for conv in convs]
    watched = {layer.name: _DeviationProbe(layer) for layer in ends}
    _clone(model, lambda layer: watched.get(layer.name, layer))(images.astype(np.float32))

    logits = _clone(model, lambda layer: layer)
    gradients = gradient_function(logits, task, of_weights=True)(images, targets)
    norms = {
        id(weight): float(np.linalg.norm(g)) for weight, g in zip(logits.trainable_variables, gradients, strict=True)
    }
    return [
        {
            "layer": conv.name,
            "deviation": float(ops.convert_to_numpy(watched[end.name].deviation)),
            "gradient_norm": norms[id(conv.trainable_variables[0])],
        }
        for conv, end in zip(convs, ends, strict=True)
    ]
