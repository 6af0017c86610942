"""One schedule through `model.fit`, from its last checkpoint."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
from tqdm import tqdm

from keras_resnet.config.runtime import Runtime
from keras_resnet.console import note, progress
from keras_resnet.errors import Diverged
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.inference.scores import losses
from keras_resnet.training import checkpoint
from keras_resnet.training.batches import Batches
from keras_resnet.training.devices import Devices
from keras_resnet.training.history import HistoryLog
from keras_resnet.training.job import Job
from keras_resnet.training.optimizers import Schedule, make_optimizer

CHECKPOINTS = "checkpoints"
NORM_BATCHES = 50


@dataclass(frozen=True)
class Session:
    """A job under way. `model` is its float32 network on one device, which training keeps current."""

    job: Job
    folder: Path
    runtime: Runtime
    devices: Devices
    model: keras.Model
    log: HistoryLog

    @property
    def classifier(self) -> KerasClassifier:
        return KerasClassifier(self.model, self.job.data.class_names, self.job.plan.preprocessing)

    def validate(self) -> dict[str, float]:
        split = self.job.data.splits.get("val")
        return figures(self.classifier.predict(split), split.labels, "val_") if split else {}


def figures(probabilities: Any, labels: Any, prefix: str = "") -> dict[str, float]:
    accuracy = (probabilities.argmax(1) == labels).mean()
    return {f"{prefix}loss": float(losses(probabilities, labels).mean()), f"{prefix}accuracy": float(accuracy)}


def fit(
    session: Session,
    batches: Batches,
    *,
    name: str = "training",
    stop: int | None = None,
    entry: Callable[[keras.Model], Any] = lambda model: model.input,
    validate: Callable[[], dict[str, float]] | None = None,
) -> checkpoint.Progress:
    """Train to step `stop`. `entry` may freeze layers, and gives the tensor that the batches stand for."""
    recipe, devices = batches.recipe, session.devices
    stop = stop or recipe.steps
    path = session.folder / CHECKPOINTS / f"{name}.safetensors"
    with devices.scope():
        working = session.model
        if devices.count > 1 or session.runtime.precision != "float32":
            working = session.job.build(session.runtime.precision)
            working.set_weights(session.model.get_weights())
        trainer = _trainer(session, entry(working), working.get_layer("logits").output, batches)
        state = checkpoint.restore(path, trainer)
        for row in state.history:
            session.log.add(row)
        if 0 < state.step < stop:
            note(f"Resuming at step {state.step} of {recipe.steps}.")

        def update_model() -> None:
            if working is not session.model:
                weights = working.get_weights()
                with devices.alone():
                    session.model.set_weights(weights)

        def validation() -> dict[str, float]:
            update_model()
            with devices.alone():
                return (validate or session.validate)()

        if state.step < stop:
            with progress(name.capitalize(), stop, "step", state.step) as bar, _deferred_signals() as signals:
                monitor = _Monitor(session, batches, state, stop, path, validation, bar, signals)
                feed = _feed(batches, state.step, stop)
                trainer.fit(feed, steps_per_epoch=stop - state.step, callbacks=[monitor], shuffle=False, verbose=0)
        trainer.optimizer.finalize_variable_values(trainer.trainable_weights)
        update_model()
    if recipe.weight_averaging and recipe.name != "finetune":
        # The average of weights has no batch-norm statistics of its own.
        for images, _, _ in batches.between(recipe.steps, recipe.steps + NORM_BATCHES):
            session.model(images, training=True)
    return state


def _trainer(session: Session, inputs: Any, logits: Any, batches: Batches) -> keras.Model:
    """The network up to its logits: a loss on clipped probabilities has no gradient where it is most wrong."""
    runtime, recipe = session.runtime, batches.recipe
    mirrored = runtime.backend == "tensorflow" and session.devices.count > 1
    kind = keras.Model
    if mirrored and runtime.xla:
        from keras_resnet.training.mirrored import CompiledReplicas

        kind = CompiledReplicas
    trainer = kind(inputs=inputs, outputs=logits)
    if recipe.small_steps:
        trainer.input_spec = keras.layers.InputSpec(ndim=4)
    optimizer = make_optimizer(recipe)
    if runtime.precision == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    loss = keras.losses.CategoricalCrossentropy(
        from_logits=True, label_smoothing=recipe.label_smoothing, dtype="float32"
    )
    accuracy = keras.metrics.CategoricalAccuracy("accuracy")
    trainer.compile(optimizer, loss, metrics=[accuracy], jit_compile=runtime.xla and not mirrored)
    optimizer.build(trainer.trainable_variables)
    return trainer


def _feed(batches: Batches, start: int, stop: int) -> Any:
    if keras.backend.backend() == "jax":
        return (batch for batch in batches.between(start, stop))
    import tensorflow as tf

    first, last = batches.at(start), batches.at(stop - 1)
    signature = tuple(
        tf.TensorSpec([a if a == b else None for a, b in zip(x.shape, y.shape, strict=True)], x.dtype)
        for x, y in zip(first, last, strict=True)
    )
    # Autotuning can hold the end of the data back for seconds.
    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = tf.data.Dataset.from_generator(lambda: batches.between(start, stop), output_signature=signature)
    return dataset.prefetch(2).with_options(options)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Let Ctrl-C and SIGTERM wait for the end of the step, so that it is saved."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt


class _Monitor(keras.callbacks.Callback):
    """Keras sees one long epoch, which can start at any step. The real epochs end here."""

    def __init__(
        self,
        session: Session,
        batches: Batches,
        state: checkpoint.Progress,
        stop: int,
        path: Path,
        validation: Callable[[], dict[str, float]],
        bar: "tqdm[Any]",
        signals: list[int],
    ) -> None:
        super().__init__()
        self.session, self.recipe, self.state, self.stop, self.path = session, batches.recipe, state, stop, path
        self.validation, self.bar, self.signals = validation, bar, signals
        self.saved = self.clock = time.monotonic()
        self.since_reset, self.earlier = 0, list(state.sums)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        state, now = self.state, time.monotonic()
        state.step, self.since_reset = state.step + 1, self.since_reset + 1
        state.seconds, self.clock = state.seconds + now - self.clock, now
        if not math.isfinite(logs["loss"]):
            raise Diverged(checkpoint.DIVERGED.format(step=state.step))
        means = (1, logs["loss"], logs["accuracy"])
        state.sums = [before + self.since_reset * mean for before, mean in zip(self.earlier, means, strict=True)]
        self.bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
        self.bar.update()

        epoch_ends = state.step % self.recipe.steps_per_epoch == 0 or state.step == self.recipe.steps
        due = now - self.saved >= self.session.job.settings.checkpoint_seconds
        if not (epoch_ends or due or self.signals or state.step == self.stop):
            return
        # On JAX, asking for the model is what brings its variables up to date.
        trainer = self.model
        if epoch_ends:
            self._end_epoch(trainer)
        if self.session.devices.host == 0:
            checkpoint.save(self.path, trainer, state)
        self.saved = time.monotonic()
        trainer.stop_training = bool(self.signals)

    def _end_epoch(self, trainer: keras.Model) -> None:
        state = self.state
        steps, loss, accuracy = state.sums
        row = {"step": state.step, "loss": loss / steps, "accuracy": accuracy / steps} | self.validation()
        with self.session.devices.alone():
            row |= {"learning_rate": float(Schedule(self.recipe)(state.step - 1)), "seconds": round(state.seconds, 2)}
        state.history.append(row)
        left = tqdm.format_interval(state.seconds / state.step * (self.stop - state.step))
        self.session.log.add(row, f"Epoch {len(state.history)}/{self.recipe.epochs}, {left} left")
        trainer.reset_metrics()
        self.since_reset, self.earlier, state.sums = 0, [0, 0, 0], [0, 0, 0]
