"""The one trainer. It runs a recipe's phases in order, and each phase's fields say what happens in it."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_resnet.config.recipe import Phase
from keras_resnet.config.stored import RuntimeRecord
from keras_resnet.console import note, progress
from keras_resnet.data.dataset import Split
from keras_resnet.data.loader import Loader
from keras_resnet.errors import Diverged
from keras_resnet.inference.predictor import Predictor, predict_quickly
from keras_resnet.models.backbone import Stages
from keras_resnet.runtime.devices import Devices, find_devices
from keras_resnet.tasks import ImageLevel, require
from keras_resnet.training import checkpoint, steps
from keras_resnet.training.head import Baseline, Probe, set_head
from keras_resnet.training.history import HistoryLog
from keras_resnet.training.optimizers import Schedule
from keras_resnet.training.plan import Job

# Fine-tuning is worth its time where the head gets this many images wrong out of fold, or this share of them.
ENOUGH_MISTAKES, ENOUGH_ERROR = 100, 1 / 3
# Where related images make validation fewer groups than this, luck would decide, and its score be shown.
LEAST_GROUPS = 30
# At batch norm's momentum of 0.9, the first steps and the initial values take about this long to fade.
SETTLING_STEPS = 100
# The longest that steps run without a look at the loss, the clock and the signals.
EXECUTION_SECONDS = 0.5
BRIEF_SECONDS = 10


class Trainer:
    """`model` is the float32 network on one device. Each phase trains a copy in the run's precision, and updates it."""

    def __init__(self, job: Job, folder: Path, runtime: RuntimeRecord, callbacks: Sequence[Any] = ()) -> None:
        self.job, self.folder, self.runtime, self.callbacks = job, folder, runtime, callbacks
        self.task, self.recipe, self.splits = job.task, job.plan.recipe, job.data.splits
        self.devices = find_devices() if runtime.devices > 1 else Devices()
        self.bfloat16 = runtime.precision == "mixed_bfloat16"
        self.model = job.initial_model()
        self.model.jit_compile = runtime.xla
        self.predictor = Predictor.of(self.model, job.plan.model)
        self.log = HistoryLog(folder if self.devices.host == 0 else None)
        # The head's images, and each one's logits from a fit without it, before any layer learnt its label.
        self.probe: Probe | None = None
        self.held_out: np.ndarray = np.empty(0)
        self.validating: np.ndarray = np.empty(0, bool)
        # Whether the probe's features and head are still the model's.
        self.head_only = False
        self.baseline: Baseline | None = None

    def train(self, stop: int | None = None) -> float:
        """Run the recipe, or pause its one phase at step `stop`. Give the seconds that training has taken."""
        seconds = 0.0
        for phase in self.recipe.phases:
            if phase.method == "probe":
                seconds += self._fit_head(phase)
            elif not phase.must_improve:
                seconds += self._descend(phase, stop)
            elif reason := self._reason_to_skip(phase):
                note(reason)
                break
            else:
                seconds += self._fine_tune(phase, stop)
        if self.callbacks and len(self.log.rows) == 1 and self.head_only:
            note("No epoch ran, so the callbacks were not called.")
        Stages(self.model).train_from(0)
        return seconds

    @property
    def out_of_fold(self) -> bool:
        """Whether the head was fitted on the validation images too."""
        return self.head_only and self.job.data.may_fit_val and "val" in self.splits

    def scored(self, part: str) -> tuple[np.ndarray, Split]:
        """The finished model's answers for a split, and the images that they are for."""
        if part == "val" and self.probe and self.out_of_fold:
            return self.probe.task.activate(self.held_out[self.validating]), self.probe.images.take(self.validating)
        images = self.splits[part]
        # Where only the head was fitted, scoring would otherwise take most of the run.
        quickly = self.head_only and self.bfloat16
        return predict_quickly(self.predictor, images) if quickly else self.predictor.predict(images), images

    def validate(self) -> dict[str, float]:
        if "val" not in self.splits:
            return {}
        answers = self.predictor.predict(self.splits["val"])
        metrics = self.task.epoch_metrics(answers, self.task.targets(self.splits["val"].labels))
        # Once there is a model to beat, each epoch shows the figures that will decide.
        deciding = self.baseline.figures(answers) if self.baseline else {}
        return {f"val_{name}": value for name, value in metrics.items()} | deciding

    def _fit_head(self, phase: Phase) -> float:
        started, job, self.head_only = time.monotonic(), self.job, True
        self.probe = Probe.of(
            self.model,
            job.plan.model,
            job.data,
            balanced=bool(self.recipe.balance_classes),
            bfloat16=self.bfloat16,
            carried=job.carried_head,
            saved=checkpoint.path_for(self.folder, phase) if self.devices.host == 0 else None,
        )
        self.held_out, self.validating = self.probe.fit_into(self.model, with_val=self.out_of_fold)
        metrics = self.probe.metrics(self.held_out, self.validating)
        self.log.add({"step": 0, "phase": phase.name, "kept": True, **metrics}, "Head")
        return time.monotonic() - started

    def _reason_to_skip(self, phase: Phase) -> str | None:
        if "val" not in self.splits:
            return "With no validation split, nothing shows whether fine-tuning helps: only the head is fitted."
        if not (self.probe and phase.skippable) or checkpoint.path_for(self.folder, phase).exists():
            return None
        task, groups = self.probe.task, self.splits["val"].groups
        fitted = self.probe.training | self.job.data.may_fit_val
        scored, count = (task.activate(self.held_out[fitted]), self.probe.targets[fitted]), fitted.sum()
        independent = len(set(groups) - {""}) + int((groups == "").sum())
        if task.error_rate(*scored) * count < min(ENOUGH_MISTAKES, ENOUGH_ERROR * count):
            metric = task.metrics[task.metric]
            reason = f"The head's {metric} is {metric.format(task.measure(*scored, task.metric), 1)} out of fold. "
            reason += f"With {count} images, fine-tuning is unlikely to beat that"
        elif independent < LEAST_GROUPS and independent <= len(groups) / 2:
            reason = f"The validation images are only {independent} groups of related ones, "
            reason += "too few to show whether fine-tuning helps"
        else:
            return None
        return f"{reason}, so the other layers stay as they are. --epochs 3 tries it anyway."

    def _fine_tune(self, phase: Phase, stop: int | None) -> float:
        task, val, first_row = require(self.task, ImageLevel, "Fine-tuning"), self.splits["val"], len(self.log.rows)
        probe = self.probe if self.head_only else None
        answers = task.activate(self.held_out[: len(val)]) if probe else self.predictor.predict(val)
        metric, balanced = self.job.metric if phase.judged_by_metric else None, bool(self.recipe.balance_classes)
        self.baseline = Baseline(self.model, task, val, answers, balanced=balanced, metric=metric)
        self.log.mark(max(0, first_row - 1), **self.baseline.before)
        if probe:
            head = probe.restart_head()
            set_head(self.model, task, head.kernel, head.bias)
        note(f"Fine-tuning: {self.recipe.describe()}")
        seconds = self._descend(phase, stop)
        kept, verdict = self.baseline.keep_better(self.predictor.predict(val))
        note(verdict)
        self.log.mark(first_row, phase=phase.name, kept=kept)
        self.head_only &= not kept
        return seconds

    def _descend(self, phase: Phase, stop: int | None) -> float:
        """Train from the phase's checkpoint to step `stop`, or to the end. Give its seconds over all its starts."""
        model, devices, recipe, runtime = self.model, self.devices, self.recipe, self.runtime
        loader = Loader(self.splits["train"], self.task.targets, self.job.plan, devices.host, devices.hosts)
        with devices.building():
            copy = model
            # Callbacks may read `model` at any step, and JAX takes the variables out of a model while it trains.
            if devices.count > 1 or runtime.precision != "float32" or self.callbacks:
                copy = self.job.build(runtime.precision)
                copy.set_weights(model.get_weights())
            if phase.frozen_batch_norm:
                for each in {model, copy}:
                    Stages(each).freeze_batch_norm()
            compiled, loader = steps.training_model(copy, phase, loader, self.task, runtime)
            state = checkpoint.restore(checkpoint.path_for(self.folder, phase), compiled)
        for row in state.history:
            self.log.add(row)
        monitor = Monitor(self, phase, copy, state, stop or recipe.steps)
        with devices.training():
            if state.step < monitor.stop:
                monitor.fit(compiled, loader)
            compiled.optimizer.finalize_variable_values(compiled.trainable_weights)
            # The moving statistics don't fit the weights in mid-schedule, after few steps, or after averaging.
            stale = min(state.step, monitor.stop) < max(recipe.steps, SETTLING_STEPS) or recipe.weight_averaging
            if stale and not phase.frozen_batch_norm:
                steps.estimate_statistics(compiled, loader, runtime)
        monitor.update_model()
        # Last, so that the weights that EarlyStopping restores are the ones kept.
        monitor.callbacks.on_train_end(monitor.logs)
        return state.seconds


class Monitor(keras.callbacks.Callback):
    """Keras sees one long epoch, which can start at any step. The real epochs end here, and checkpoints are saved."""

    def __init__(
        self, trainer: Trainer, phase: Phase, copy: keras.Model, state: checkpoint.Progress, stop: int
    ) -> None:
        super().__init__()
        self.trainer, self.phase, self.copy, self.state, self.stop = trainer, phase, copy, state, stop
        self.recipe, self.checkpoint_seconds = trainer.recipe, trainer.job.settings.checkpoint_seconds
        self.running, self.step_seconds, self.in_epoch = 1, math.inf, False
        self.since_reset, self.earlier = 0, list(state.sums)
        self.logs: dict[str, float] = {}
        # The user's callbacks see the float32 network. They read these two, which only `compile` and `fit` would set.
        trainer.model.stop_training, trainer.model.optimizer = False, None
        shape = {"epochs": self.recipe.epochs, "steps": self.recipe.steps_per_epoch, "verbose": 0}
        self.callbacks = keras.callbacks.CallbackList(list(trainer.callbacks), model=trainer.model, **shape)
        self.callbacks.on_train_begin()

    def fit(self, compiled: keras.Model, loader: Loader) -> None:
        first, title = self.state.step, self.phase.name.capitalize()
        if first:
            note(f"Resuming at step {first} of {self.recipe.steps}.")
        self.saved = self.clock = time.monotonic()
        with progress(title, self.stop, "step", first) as self.bar, _deferred_signals() as self.signals:
            steps.fit_steps(compiled, loader, range(first, self.stop), self.trainer.runtime, self, self.next_steps)

    def update_model(self) -> None:
        if self.copy is not self.trainer.model:
            self.trainer.model.set_weights(self.copy.get_weights())

    def next_steps(self) -> int:
        """How many steps to run before the host is waited for again. An execution ends where an epoch does."""
        epoch, batch = divmod(self.state.step, self.recipe.steps_per_epoch)
        # Hosts must agree on the count, so they can't go by their clocks.
        step_seconds = EXECUTION_SECONDS / 10 if self.trainer.devices.hosts > 1 else self.step_seconds
        in_time = int(min(EXECUTION_SECONDS, self.checkpoint_seconds) / step_seconds)
        self.running = max(1, min(in_time, self.recipe.steps_per_epoch - batch, self.stop - self.state.step))
        if not self.in_epoch:
            self.callbacks.on_epoch_begin(epoch)
        self.callbacks.on_train_batch_begin(batch)
        self.in_epoch, self.began = True, time.monotonic()
        return self.running

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        state, now = self.state, time.monotonic()
        state.step, self.since_reset = state.step + self.running, self.since_reset + self.running
        self.step_seconds = max(now - self.began, 1e-6) / self.running
        state.seconds, self.clock = state.seconds + now - self.clock, now
        if not math.isfinite(logs["loss"]):
            raise Diverged(checkpoint.DIVERGED.format(step=state.step))
        # Keras gives the means since its metrics were last reset, and a resumed epoch began before that.
        names = ["loss", *sorted(logs.keys() - {"loss"})[:1]]
        means = (1, logs["loss"], logs[names[-1]])
        state.sums = [before + self.since_reset * mean for before, mean in zip(self.earlier, means, strict=True)]
        self.bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
        self.bar.update(self.running)
        self.callbacks.on_train_batch_end((state.step - 1) % self.recipe.steps_per_epoch, logs)
        self._stop_if_asked()

        epoch_ends = state.step % self.recipe.steps_per_epoch == 0 or state.step == self.recipe.steps
        due = now - self.saved >= self.checkpoint_seconds or self.signals
        if not (epoch_ends or due or state.step == self.stop):
            return
        # On JAX, asking for the model is what brings its variables up to date.
        model = self.model
        if epoch_ends:
            self._end_epoch(names)
            model.reset_metrics()
        # Where epochs take a moment, as on a GPU, saving each would cost more than it could save.
        brief = now - self.saved < BRIEF_SECONDS and self.trainer.runtime.device != "CPU"
        if brief and not (due or self.signals or state.step == self.stop):
            return
        if self.trainer.devices.host == 0:
            checkpoint.save(checkpoint.path_for(self.trainer.folder, self.phase), model, state)
        self.saved = time.monotonic()
        model.stop_training = bool(self.signals) or state.step == self.stop

    def _end_epoch(self, names: Sequence[str]) -> None:
        trainer, state, (count, *sums) = self.trainer, self.state, self.state.sums
        self.logs = {name: total / count for name, total in zip(names, sums, strict=False)}
        due = (len(state.history) + 1) % self.recipe.validate_every == 0 or state.step == self.recipe.steps
        with trainer.devices.alone():
            # A callback may watch any epoch's validation.
            if due or trainer.callbacks:
                self.update_model()
                self.logs |= trainer.validate()
            self.logs["learning_rate"] = float(Schedule(self.recipe)(state.step - 1)) * self.phase.rate_factor
            state.history.append(row := {"step": state.step, **self.logs, "seconds": round(state.seconds, 2)})
            left = tqdm.format_interval(state.seconds / state.step * (self.stop - state.step))
            trainer.log.add(row, f"Epoch {len(state.history)}/{self.recipe.epochs}, {left} left")
            self.callbacks.on_epoch_end((state.step - 1) // self.recipe.steps_per_epoch, self.logs)
        self._stop_if_asked()
        self.in_epoch, self.since_reset, self.earlier, state.sums = False, 0, [0, 0, 0], [0, 0, 0]

    def _stop_if_asked(self) -> None:
        if self.trainer.model.stop_training and self.state.step < self.stop:
            self.stop = self.state.step
            note(f"A callback stopped training at step {self.stop} of {self.recipe.steps}.")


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
