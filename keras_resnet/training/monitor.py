"""What happens between steps: progress, the end of an epoch, checkpoints and signals."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
from tqdm import tqdm

from keras_resnet.config.recipe import Recipe
from keras_resnet.console import note
from keras_resnet.errors import Diverged
from keras_resnet.training import checkpoint
from keras_resnet.training.callbacks import UserCallbacks
from keras_resnet.training.optimizers import Schedule

if TYPE_CHECKING:
    from keras_resnet.training.trainer import Trainer

# The longest that steps run without a look at the loss, the clock and the signals.
EXECUTION_SECONDS = 0.5
BRIEF_SECONDS = 10


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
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


class Monitor(keras.callbacks.Callback):
    """Keras sees one long epoch, which can start at any step. The real epochs end here."""

    def __init__(
        self,
        trainer: "Trainer",
        recipe: Recipe,
        state: checkpoint.Progress,
        stop: int,
        path: Path,
        validation: Callable[[], dict[str, float]],
        bar: "tqdm[Any]",
        signals: list[int],
        callbacks: UserCallbacks | None = None,
    ) -> None:
        super().__init__()
        self.trainer, self.recipe, self.state, self.stop, self.path = trainer, recipe, state, stop, path
        self.validation, self.bar, self.signals, self.callbacks = validation, bar, signals, callbacks
        self.running, self.step_seconds = 1, math.inf
        self.saved = self.clock = self.began = time.monotonic()
        self.since_reset, self.earlier = 0, list(state.sums)

    def next_steps(self) -> int:
        """How many steps to run before the host is waited for again. An execution ends where an epoch does."""
        per_epoch, step = self.recipe.steps_per_epoch, self.state.step
        # Hosts must agree on the count, so they can't go by their clocks.
        self.step_seconds = EXECUTION_SECONDS / 10 if self.trainer.devices.hosts > 1 else self.step_seconds
        seconds = min(EXECUTION_SECONDS, self.trainer.job.settings.checkpoint_seconds)
        self.running = max(1, min(int(seconds / self.step_seconds), per_epoch - step % per_epoch, self.stop - step))
        if self.callbacks:
            self.callbacks.before_steps(step)
        self.began = time.monotonic()
        return self.running

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        state, now = self.state, time.monotonic()
        state.step, self.since_reset = state.step + self.running, self.since_reset + self.running
        self.step_seconds = max(now - self.began, 1e-6) / self.running
        state.seconds, self.clock = state.seconds + now - self.clock, now
        if not math.isfinite(logs["loss"]):
            raise Diverged(checkpoint.DIVERGED.format(step=state.step))
        self.has_accuracy = "accuracy" in logs
        means = (1, logs["loss"], logs.get("accuracy", 0))
        state.sums = [before + self.since_reset * mean for before, mean in zip(self.earlier, means, strict=True)]
        self.bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
        self.bar.update(self.running)
        if self.callbacks:
            self.callbacks.after_steps(state.step, logs)
            self._stop_if_asked()

        epoch_ends = state.step % self.recipe.steps_per_epoch == 0 or state.step == self.recipe.steps
        due = now - self.saved >= self.trainer.job.settings.checkpoint_seconds
        if not (epoch_ends or due or self.signals or state.step == self.stop):
            return
        # On JAX, asking for the model is what brings its variables up to date.
        model = self.model
        if epoch_ends:
            self._end_epoch(model)
        # Where epochs take a moment, as on a GPU, saving each would cost more than it could save.
        brief = now - self.saved < BRIEF_SECONDS and self.trainer.runtime.device != "CPU"
        if brief and not (due or self.signals or state.step == self.stop):
            return
        if self.trainer.devices.host == 0:
            checkpoint.save(self.path, model, state)
        self.saved = time.monotonic()
        model.stop_training = bool(self.signals) or state.step == self.stop

    def _stop_if_asked(self) -> None:
        if self.callbacks and self.callbacks.want_to_stop and self.state.step < self.stop:
            self.stop = self.state.step
            note(f"A callback stopped training at step {self.stop} of {self.recipe.steps}.")

    def _end_epoch(self, model: keras.Model) -> None:
        state = self.state
        steps, loss, accuracy = state.sums
        row = {"step": state.step, "loss": loss / steps} | ({"accuracy": accuracy / steps} if self.has_accuracy else {})
        due = (len(state.history) + 1) % self.recipe.validate_every == 0 or state.step == self.recipe.steps
        with self.trainer.devices.alone():
            # A callback may watch any epoch's validation.
            row |= self.validation() if due or self.callbacks else {}
            row |= {"learning_rate": float(Schedule(self.recipe)(state.step - 1)), "seconds": round(state.seconds, 2)}
        state.history.append(row)
        left = tqdm.format_interval(state.seconds / state.step * (self.stop - state.step))
        self.trainer.log.add(row, f"Epoch {len(state.history)}/{self.recipe.epochs}, {left} left")
        if self.callbacks:
            with self.trainer.devices.alone():
                self.callbacks.after_epoch(state.step, row)
            self._stop_if_asked()
        model.reset_metrics()
        self.since_reset, self.earlier, state.sums = 0, [0, 0, 0], [0, 0, 0]
