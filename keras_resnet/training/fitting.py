"""One phase of gradient descent through `model.fit`, from its last checkpoint."""

from typing import TYPE_CHECKING, Any

import keras

from keras_resnet.config.recipe import Phase, Recipe
from keras_resnet.config.runtime import Runtime
from keras_resnet.console import note, progress
from keras_resnet.data.loader import Loader
from keras_resnet.models.backbone import Stages
from keras_resnet.models.heads import LOGITS
from keras_resnet.runtime.loss_scaling import loss_scaled
from keras_resnet.tasks import Task
from keras_resnet.training import checkpoint, resident
from keras_resnet.training.callbacks import UserCallbacks
from keras_resnet.training.feeding import fit_steps
from keras_resnet.training.monitor import Monitor, deferred_signals
from keras_resnet.training.optimizers import make_optimizer
from keras_resnet.training.statistics import estimate_statistics, moving_statistics_are_stale

if TYPE_CHECKING:
    from keras_resnet.training.trainer import Trainer


def fit_phase(trainer: "Trainer", phase: Phase, loader: Loader, stop: int | None) -> float:
    """Train `trainer.model` to step `stop`, or to the schedule's end. Give the phase's seconds over all its starts."""
    model, devices, recipe = trainer.model, trainer.devices, loader.recipe
    stop, path = stop or recipe.steps, checkpoint.path_for(trainer.folder, phase)
    with devices.building():
        working_copy = model
        # Callbacks may read `model` at any step, and JAX takes the variables out of a model while it trains.
        if devices.count > 1 or trainer.runtime.precision != "float32" or trainer.job.callbacks:
            working_copy = trainer.job.build(trainer.runtime.precision)
            working_copy.set_weights(model.get_weights())
        if phase.frozen_batch_norm:
            for each in {model, working_copy}:
                Stages(each).freeze_batch_norm()
        compiled, batches = training_model(working_copy, phase, loader, trainer.task, trainer.runtime)
        state = checkpoint.restore(path, compiled)
    for row in state.history:
        trainer.log.add(row)
    if 0 < state.step < stop:
        note(f"Resuming at step {state.step} of {recipe.steps}.")

    def update_model() -> None:
        if working_copy is not model:
            model.set_weights(working_copy.get_weights())

    def validate() -> dict[str, float]:
        update_model()
        return trainer.validation_metrics()

    callbacks = UserCallbacks(trainer.job.callbacks, model, recipe) if trainer.job.callbacks else None
    with devices.training():
        if state.step < stop:
            with progress(phase.name.capitalize(), stop, "step", state.step) as bar, deferred_signals() as signals:
                monitor = Monitor(trainer, recipe, state, stop, path, validate, bar, signals, callbacks)
                fit_steps(compiled, batches, range(state.step, stop), trainer.runtime, monitor, monitor.next_steps)
        compiled.optimizer.finalize_variable_values(compiled.trainable_weights)
        if moving_statistics_are_stale(recipe, min(state.step, stop)) and not phase.frozen_batch_norm:
            estimate_statistics(compiled, batches, trainer.runtime)
    update_model()
    if callbacks:
        # Last, so that the weights that EarlyStopping restores are the ones kept.
        callbacks.finish()
    return state.seconds


def training_model(
    network: keras.Model, phase: Phase, loader: Loader, task: Task, runtime: Runtime
) -> tuple[keras.Model, Loader]:
    """The network from the loader's batches to its logits, compiled, and the loader that feeds that."""
    Stages(network).train_from(phase.first_stage)
    ends = network.input, network.get_layer(LOGITS).output
    if resident.is_faster(runtime) and resident.fits_on_device(loader):
        loader = resident.CropIndices.of(loader)
        ends = resident.fed_by(loader, *ends)
    return _compiled(network, *ends, loader.recipe, task, runtime), loader


def _compiled(
    network: keras.Model, inputs: Any, logits: Any, recipe: Recipe, task: Task, runtime: Runtime
) -> keras.Model:
    mirrored = runtime.backend == "tensorflow" and runtime.devices > 1
    kind = keras.Model
    if mirrored and runtime.xla:
        from keras_resnet.runtime.mirrored import CompiledReplicas

        kind = CompiledReplicas
    model = kind(inputs=inputs, outputs=logits)
    if recipe.small_steps:
        model.input_spec = keras.layers.InputSpec(ndim=4)
    optimizer = make_optimizer(recipe, runtime.precision, network)
    if runtime.precision == "mixed_float16":
        optimizer = loss_scaled(optimizer)
    model.compile(optimizer, **task.training_loss(recipe.label_smoothing), jit_compile=runtime.xla and not mirrored)
    optimizer.build(model.trainable_variables)
    return model
