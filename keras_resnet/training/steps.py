"""The compiled training step, and how it is fed so that the device stays busy."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.config.recipe import Phase
from keras_resnet.config.stored import RuntimeRecord
from keras_resnet.console import working
from keras_resnet.data.augmentation import Samples, shift_offsets
from keras_resnet.data.loader import Loader
from keras_resnet.data.parallel import ahead
from keras_resnet.models.backbone import Stages, leaf_layers
from keras_resnet.models.names import LOGITS
from keras_resnet.runtime.devices import CompiledReplicas
from keras_resnet.runtime.precision import loss_scaled
from keras_resnet.runtime.private import join_steps
from keras_resnet.tasks import Task
from keras_resnet.training.optimizers import make_optimizer

MAX_RESIDENT_BYTES = 2**30
# A mean of this many batches is as steady as the moving one.
STATISTICS_BATCHES = 20


def training_model(
    network: keras.Model, phase: Phase, loader: Loader, task: Task, runtime: RuntimeRecord
) -> tuple[keras.Model, Loader]:
    """The network from the loader's batches to its logits, compiled, and the loader that feeds that."""
    Stages(network).train_from(phase.first_stage)
    recipe, inputs, logits = loader.recipe, network.input, network.get_layer(LOGITS).output
    if residence_pays(runtime) and fits_on_device(loader):
        loader, pixels_to_logits = CropIndices.of(loader), keras.Model(inputs, logits)
        images = ResidentImages(loader)
        inputs = keras.Input((1 + images.height + images.width,), dtype="int32")
        logits = pixels_to_logits(images(inputs))
    mirrored = runtime.backend == "tensorflow" and runtime.devices > 1
    kind = CompiledReplicas if mirrored and runtime.xla else keras.Model
    model = kind(inputs=inputs, outputs=logits)
    if recipe.small_steps:
        model.input_spec = keras.layers.InputSpec(ndim=4)
    scaled = recipe.replace(learning_rate=recipe.learning_rate * phase.rate_factor)
    optimizer = make_optimizer(scaled, runtime.precision, network)
    if runtime.precision == "mixed_float16":
        optimizer = loss_scaled(optimizer)
    loss = task.training_loss(recipe.label_smoothing or 0)
    model.compile(optimizer, **loss, jit_compile=runtime.xla and not mirrored)
    optimizer.build(model.trainable_variables)
    return model, loader


def fit_steps(
    model: keras.Model,
    loader: Loader,
    steps: range,
    runtime: RuntimeRecord,
    callback: keras.callbacks.Callback,
    steps_per_execution: Callable[[], int] = lambda: 1,
) -> None:
    """Run `model.fit` on the batches of these steps, until the callback stops it. That sees one batch an execution.

    Keras's own `steps_per_execution` is a constant. It would run past the end of an epoch, and on JAX it compiles
    the step a second time for a remainder.
    """
    alone, on_jax = runtime.devices == 1, runtime.backend == "jax"
    # With several devices, Keras splits each batch and sends the parts.
    send = keras.ops.convert_to_tensor if alone else lambda array: array
    from_the_start = partial(ahead, lambda step: tuple(map(send, loader.at(step))), steps)
    data, direct = from_the_start(), None
    if alone and not on_jax:
        # tf.data would take the batches back to the host, so it gets a stand-in.
        data, direct = _dataset(loader, steps, partial(itertools.repeat, tuple(loader.at(steps[0])))), data
    elif not on_jax:
        # Keras opens a dataset more than once, and what a discarded iterator has read ahead must not be lost.
        data = _dataset(loader, steps, from_the_start)
    with ExitStack() as undo:
        # `fit` makes the step only after it has built the metrics, which JAX's shardings must include.
        joining = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: undo.callback(join_steps(model, steps_per_execution, direct))
        )
        model.fit(data, steps_per_epoch=len(steps), callbacks=[joining, callback], shuffle=False, verbose=0)


def _dataset(loader: Loader, steps: range, batches: Callable[[], Iterator[Any]]) -> Any:
    import tensorflow as tf

    signature = tuple(
        tf.TensorSpec([a if a == b else None for a, b in zip(x.shape, y.shape, strict=True)], x.dtype)
        for x, y in zip(loader.at(steps[0]), loader.at(steps[-1]), strict=True)
    )
    # Autotuning can hold the end of the data back for seconds.
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_generator(batches, output_signature=signature).with_options(options)


def residence_pays(runtime: RuntimeRecord) -> bool:
    """Whether to keep a small data set on the device, and crop it there. On a GPU, only XLA can gather uint8."""
    return runtime.device != "CPU" and runtime.xla


def fits_on_device(loader: Loader) -> bool:
    recipe, store = loader.recipe, loader.split.array_of(loader.plan.preprocessing.shape)
    only_shifts = recipe.crop == "shift" and not recipe.alters_pixels
    return only_shifts and store is not None and store.nbytes <= MAX_RESIDENT_BYTES


class CropIndices(Loader):
    """In place of each cropped image: its number in the store, the rows to take, and the columns. Padding is -1."""

    def samples(self, chosen: np.ndarray, targets: np.ndarray, step: int) -> Samples:
        draws, reach = self.draws(step)[0], self.recipe.shift
        starts = shift_offsets(reach, draws[:, 1:])
        padding: dict[str, Any] = {"constant_values": -1} if self.fill else {"mode": "symmetric"}
        rows, columns = (
            np.pad(np.arange(side), reach, **padding)[starts[:, [axis]] + np.arange(side)]
            for axis, side in enumerate(self.plan.preprocessing.shape[:2])
        )
        columns = np.where(self.flips(chosen, step, draws[:, 0])[:, None], columns[:, ::-1], columns)
        return Samples(np.column_stack([self.split.rows[chosen], rows, columns]).astype(np.int32), targets)


class ResidentImages(keras.layers.Layer):
    """Holds the images, and turns crop indices into pixels."""

    def __init__(self, indices: CropIndices) -> None:
        super().__init__(dtype="float32")
        images = np.asarray(indices.split.store)
        self.height, self.width, channels = images.shape[1:]
        self.fill = indices.fill
        # A variable, because a compiler would copy a constant into the program.
        self.pixels = keras.Variable(images.reshape(-1, channels), dtype="uint8", trainable=False, aggregation="none")

    def call(self, indices: Any) -> Any:
        image = indices[:, :1, None]
        rows, columns = indices[:, 1 : 1 + self.height, None], indices[:, None, 1 + self.height :]
        places = (image * self.height + ops.maximum(rows, 0)) * self.width + ops.maximum(columns, 0)
        views = ops.cast(ops.take(self.pixels, places, axis=0), "float32")
        if not self.fill:
            return views
        return ops.where(ops.minimum(rows, columns)[..., None] < 0, ops.array(self.fill, "float32"), views)


@working("Estimating batch-norm statistics")
def estimate_statistics(model: keras.Model, loader: Loader, runtime: RuntimeRecord) -> None:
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
    count = min(STATISTICS_BATCHES, recipe.steps_per_epoch + 1)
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
