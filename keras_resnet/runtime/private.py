"""Every private API of another library that the package uses. tests/runtime/test_private.py checks each."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple


def onednn_is_on() -> bool:
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def backend_has_started() -> bool:
    """Whether TensorFlow or JAX has looked for devices, which starts CUDA. Asking in public would do just that."""
    eager, bridge = sys.modules.get("tensorflow.python.eager.context"), sys.modules.get("jax._src.xla_bridge")
    context = eager and eager.context_safe()
    return bool((context and context._physical_devices is not None) or (bridge and bridge.backends_are_initialized()))


def with_constant_weights(concrete_function: Any) -> Any:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(concrete_function, lower_control_flow=False)


def keep_control_flow_in_functions(graph_def: Any) -> None:
    """By default TensorFlow inlines every branch and loop of a function each time that it sets the function up."""
    for function in graph_def.library.function:
        for node in function.node_def:
            node.attr.pop("_lower_using_switch_merge", None)


def all_layers(layer: Any) -> list[Any]:
    """The layer and those inside it, at any depth. `Model.layers` doesn't enter custom layers."""
    return list(layer._flatten_layers())


class Call(NamedTuple):
    layer: Any
    inputs: Any
    output: Any


@contextmanager
def recorded_calls(model: Any, offsets: dict[int, Any] | None = None) -> Iterator[list[Call]]:
    """The calls of the model's innermost layers, in order. `offsets` are added to the outputs of those calls."""
    import keras

    calls: list[Call] = []

    def record(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if offsets and len(calls) in offsets:
            output = output + keras.ops.cast(offsets[len(calls)], output.dtype)
        calls.append(Call(layer, args[0] if args else kwargs.get("inputs"), output))
        return output

    layers = {layer: vars(layer).get("call") for layer in all_layers(model) if len(all_layers(layer)) == 1}
    try:
        # Keras has no hooks, so `call` is replaced: on these instances alone, and past its tracking of attributes.
        for layer in layers:
            vars(layer)["call"] = partial(record, layer, layer.call)
        yield calls
    finally:
        for layer, own in layers.items():
            vars(layer).pop("call", None)
            vars(layer).update({"call": own} if own else {})


def producer_of(tensor: Any) -> tuple[Any, list[Any]]:
    """The operation that made a symbolic tensor, and the inputs of that call."""
    operation, node, _ = tensor._keras_history
    return operation, list(operation._inbound_nodes[node].input_tensors)


def loss_arguments(loss: Any) -> dict[str, Any]:
    """What a Keras loss class passes to the function that it wraps."""
    return getattr(loss, "_fn_kwargs", {})


def safe_mode() -> Any:
    """`safe_mode=True` alone gives way to an earlier `keras.config.enable_unsafe_deserialization()`."""
    from keras.src.saving.serialization_lib import SafeModeScope

    return SafeModeScope(True)


def runs_eagerly() -> bool:
    """Whether variables have their values here: not in a graph, and not in one of JAX's stateless steps."""
    import keras
    from keras.src.backend.common.stateless_scope import in_stateless_scope

    on_tensorflow = keras.backend.backend() == "tensorflow"
    return not in_stateless_scope() and (not on_tensorflow or sys.modules["tensorflow"].executing_eagerly())


def is_differentiating() -> bool:
    """Whether this is a training step. `training` doesn't say: a frozen backbone is often called without it."""
    import keras
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    if keras.backend.backend() == "tensorflow":
        from tensorflow.python.eager.record import could_possibly_record

        return could_possibly_record()
    # Under `jax.grad`, the trainable variables are tracers that hold a primal and a tangent.
    scope = get_stateless_scope()
    return scope is not None and any(hasattr(value, "primal") for value in scope.state_mapping.values())


class Fit(NamedTuple):
    model: Any
    x: Any
    y: Any
    validation_data: Any
    # The list that Keras goes through. One that is appended during a call gets that call too.
    callbacks: list[Any]
    # Whether it is in its first epoch, and not in that epoch's validation.
    begins: bool


def running_fit() -> Fit | None:
    """The `model.fit` from which this was called. Keras tells a layer or a callback nothing of its arguments."""
    frame, validates = inspect.currentframe(), False
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("keras.src.backend."):
            validates |= frame.f_code.co_name == "evaluate"
            if frame.f_code.co_name == "fit":
                own = frame.f_locals
                begins = not validates and own.get("epoch") == own["initial_epoch"]
                return Fit(own["self"], own["x"], own["y"], own["validation_data"], own["callbacks"].callbacks, begins)
    return None


def files_behind(batches: Any) -> list[str]:
    """The files that `image_dataset_from_directory` listed, also behind `map`, `cache` or `prefetch`."""
    if hasattr(batches, "file_paths"):
        return list(map(str, batches.file_paths))
    inputs = batches._inputs() if hasattr(batches, "element_spec") and hasattr(batches, "_inputs") else ()
    return [path for each in inputs for path in files_behind(each)]


def heed_next_trainable(model: Any) -> None:
    """On TensorFlow, Keras skips `model.trainable = True` if the value `is` True, and frozen layers stay frozen."""
    for each in all_layers(model):
        if each.trainable and each._layers:
            each._trainable = 1


def join_steps(model: Any, count: Callable[[], int], batches: Iterator[Any] | None = None) -> Callable[[], None]:
    """Have a `fit` that has begun run `count()` steps for each batch that its callbacks see. Give what undoes that.

    On TensorFlow, `batches` take the place of its own data.
    """
    one_step, on_jax = model.train_function, sys.modules["keras"].backend.backend() == "jax"

    def several_steps(*arguments: Any) -> Any:
        for _ in range(count()):
            result = one_step(*arguments) if batches is None else one_step(batches)
            # JAX passes the variables from step to step.
            arguments = (result[1], arguments[1]) if on_jax else arguments
        return result

    model.train_function = several_steps
    return lambda: setattr(model, "train_function", one_step)


def loss_tracker(model: Any) -> Any:
    return model._loss_tracker


def slot_index(optimizer: Any, variable: Any) -> int:
    """A variable's position among those that the optimizer was built for."""
    return optimizer._get_variable_index(variable)


class UpdatesTogether:
    """Gives an optimizer's `update_together` all gradients at once, where Keras would call `update_step` for each."""

    def _backend_update_step(self: Any, gradients: Any, variables: Any, learning_rate: Any) -> None:
        # Under a TensorFlow strategy, Keras sums the replicas' gradients here and updates each replica's copy.
        if getattr(getattr(self, "_distribution_strategy", None), "num_replicas_in_sync", 1) > 1:
            super()._backend_update_step(gradients, variables, learning_rate)  # type: ignore[misc]
        else:
            self.update_together(gradients, variables, learning_rate)


def add_oracle_service(oracle: Any, server: Any) -> None:
    """Keras Tuner's own gRPC service, without the `start_server` that would wait for ever for a dead worker."""
    from keras_tuner.src import protos
    from keras_tuner.src.distribute.oracle_chief import OracleServicer

    protos.get_service_grpc().add_OracleServicer_to_server(OracleServicer(oracle), server)


def write_event(file: Any, **fields: Any) -> None:
    """TensorBoard's public writer works on a thread, where a full disk would go unreported."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    RecordWriter(file).write(Event(**fields).SerializeToString())


def take_as_evaluated(coco_eval: Any) -> None:
    """Have pycocotools accumulate its `evalImgs` as those of its present `params`, without matching boxes again."""
    coco_eval._paramsEval = coco_eval.params
