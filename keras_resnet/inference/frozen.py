"""A Keras model as a float32 graph of constants, with batch norm and scaling folded into its convolutions."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.inference.rewriting import Editor, lower_to_bfloat16
from keras_resnet.inference.runtimes import FEATURES, OUTPUT, Network
from keras_resnet.models.layers import tracing_for_constants
from keras_resnet.runtime.hardware import single_images_are_slow
from keras_resnet.runtime.private import with_constant_weights

# The names of its nodes: the input, then the output and what the last dense layer reads.
INPUT, OUTPUTS = "images", ("network_output", "network_features")


@dataclass(frozen=True)
class Frozen:
    """TensorFlow copies a graph at every step, so the kernels are kept apart, and go in as late as they can."""

    # A GraphDef whose kernels are constants with a shape and no content.
    skeleton: Any
    # Their content, by node name.
    weights: dict[str, np.ndarray]

    @property
    def graph(self) -> Any:
        """The whole GraphDef."""
        graph = self._of(self.skeleton.node)
        self.fill(graph)
        return graph

    @property
    def megabytes(self) -> float:
        return (self.skeleton.ByteSize() + sum(each.nbytes for each in self.weights.values())) / 1e6

    def fill(self, graph: Any) -> None:
        """Put the kernels into their nodes of a GraphDef."""
        for node in graph.node:
            if node.name in self.weights:
                node.attr["value"].tensor.tensor_content = self.weights[node.name].tobytes()

    def empty_kernels(self) -> dict[str, Any]:
        """Add them to the current graph, under the names that `fill` looks for."""
        nodes = [node for node in self.skeleton.node if node.name in self.weights]
        tensors = tf.import_graph_def(tf.compat.v1.GraphDef(node=nodes), {}, [f"{n.name}:0" for n in nodes], name="")
        return {node.name: tensor for node, tensor in zip(nodes, tensors, strict=True)}

    def apply(self, images: Any, kernels: dict[str, Any], outputs: int = 2) -> list[Any]:
        """Add the network to the current graph. Without `kernels` it brings its own."""
        graph = self._of(node for node in self.skeleton.node if node.name not in kernels) if kernels else self.graph
        wanted = [f"{name}:0" for name in OUTPUTS[:outputs]]
        return tf.import_graph_def(graph, {INPUT: images, **kernels}, wanted, name="network")

    def function(self, batch: int | None = None, outputs: int = 2) -> Any:
        """From float32 images to the output and the features. oneDNN lays constant kernels out only once."""
        return self._wrapped({}, batch, outputs)

    def network(self) -> Network:
        """With one copy of the kernels. It starts sooner than `function`, and lays them out again for each batch."""
        function = self._wrapped({name: tf.constant(value) for name, value in self.weights.items()}, None, 2)

        def run(views: list[np.ndarray]) -> dict[str, np.ndarray]:
            batch = views * 2 if len(views) == 1 and single_images_are_slow() else views
            output, features = function(tf.constant(np.stack(batch, dtype=np.float32)))
            return {OUTPUT: output.numpy()[: len(views)], FEATURES: features.numpy()[: len(views)]}

        return run

    def in_bfloat16(self) -> Self:
        """The convolutions. The input, the head and the outputs stay float32."""
        skeleton, weights = self._of(self.skeleton.node), dict(self.weights)
        lower_to_bfloat16(skeleton, weights, OUTPUTS)
        return replace(self, skeleton=skeleton, weights=weights).pruned()

    def _wrapped(self, kernels: dict[str, Any], batch: int | None, outputs: int) -> Any:
        def network(images: Any) -> Any:
            return self.apply(images, {name: tf.identity(value) for name, value in kernels.items()}, outputs)

        (placeholder,) = (node for node in self.skeleton.node if node.name == INPUT)
        spec = tf.TensorSpec([batch, *(d.size for d in placeholder.attr["shape"].shape.dim[1:])], name=INPUT)
        return tf.compat.v1.wrap_function(network, [spec])

    def pruned(self) -> Self:
        """Only the nodes that the outputs need, each after its inputs."""
        nodes, needed = {node.name: node for node in self.skeleton.node}, dict[str, Any]()
        waiting = [*OUTPUTS, INPUT]
        while waiting:
            sources = (tensor.split(":")[0] for tensor in nodes[waiting[-1]].input)
            if missing := [name for name in sources if name not in needed]:
                waiting += missing
            else:
                name = waiting.pop()
                needed[name] = nodes[name]
        weights = {name: value for name, value in self.weights.items() if name in needed}
        return replace(self, skeleton=self._of(needed.values()), weights=weights)

    def _of(self, nodes: Iterable[Any]) -> Any:
        return tf.compat.v1.GraphDef(node=nodes, library=self.skeleton.library, versions=self.skeleton.versions)


def trace(model: Any, shape: tuple[int, ...]) -> Any:
    """The model's output, in a graph whose function calls are inlined and whose weights `known_values` can read."""
    traced = tf.function(lambda images: keras.tree.flatten(model(images, training=False))[0], autograph=False)
    with tracing_for_constants():
        concrete = traced.get_concrete_function(tf.TensorSpec([None, *shape], name=INPUT))
    # TensorFlow's converter takes seconds, and seven times the weights' memory.
    (output,) = (concrete if _only_reads_variables(concrete.graph) else with_constant_weights(concrete)).outputs
    # Closing casts are left out, because the server carries no half precision.
    while output.op.type in ("Cast", "Identity") and output.dtype.is_floating and output.op.inputs[0].dtype.is_floating:
        output = output.op.inputs[0]
    return output


def _only_reads_variables(graph: Any) -> bool:
    readers = {reader.type for captured in graph.internal_captures for reader in captured.consumers()}
    return readers <= {"ReadVariableOp"} and not graph.as_graph_def().library.function


def freeze(model: Any, shape: tuple[int, ...]) -> Frozen:
    output = trace(model, shape)
    graph = output.graph
    with graph.as_default():
        for tensor, name in zip((output, _last_matmul_input(output)), OUTPUTS, strict=True):
            tf.identity(tensor, name)
    editor = Editor(graph)
    for op in graph.get_operations():
        if op.type == "Conv2D":
            editor.fold_into(op)
    for op in graph.get_operations():
        editor.skip_unread_pixels(op)
    return Frozen(editor.definition, editor.weights).pruned()


def _last_matmul_input(output: Any) -> Any:
    """What the last dense layer reads, or the output itself where there is none."""
    waiting, seen = deque([output.op]), set[str]()
    while waiting:
        op = waiting.popleft()
        if op.type == "MatMul":
            return op.inputs[0]
        fresh = [tensor.op for tensor in op.inputs if tensor.op.name not in seen]
        seen.update(each.name for each in fresh)
        waiting.extend(fresh)
    return output
