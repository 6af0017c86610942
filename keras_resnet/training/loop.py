"""One schedule through `model.fit`, from its last checkpoint."""

from collections.abc import Callable
from typing import Any

import keras

from keras_resnet.console import note, progress
from keras_resnet.training import checkpoint, resident
from keras_resnet.training.batches import Batches
from keras_resnet.training.monitor import Monitor, deferred_signals
from keras_resnet.training.optimizers import make_optimizer
from keras_resnet.training.session import Session
from keras_resnet.training.statistics import estimate_statistics, statistics_lag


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
    path = session.folder / checkpoint.CHECKPOINTS / f"{name}.safetensors"
    with devices.building():
        working = session.model
        if devices.count > 1 or session.runtime.precision != "float32":
            working = session.job.build(session.runtime.precision)
            working.set_weights(session.model.get_weights())
        ends, fed = (entry(working), working.get_layer("logits").output), batches
        if resident.pays(session.runtime) and resident.can_reside(batches):
            fed = resident.Picks(batches.split, batches.classes, batches.plan, devices.host, devices.hosts)
            ends = resident.fed_by(fed, *ends)
        trainer = _trainer(session, *ends, batches)
        state = checkpoint.restore(path, trainer)
    for row in state.history:
        session.log.add(row)
    if 0 < state.step < stop:
        note(f"Resuming at step {state.step} of {recipe.steps}.")

    def update_model() -> None:
        if working is not session.model:
            session.model.set_weights(working.get_weights())

    def validation() -> dict[str, float]:
        update_model()
        return (validate or session.validate)()

    with devices.training():
        if state.step < stop:
            with progress(name.capitalize(), stop, "step", state.step) as bar, deferred_signals() as signals:
                monitor = Monitor(session, recipe, state, stop, path, validation, bar, signals)
                feed = _feed(fed, state.step, stop)
                trainer.fit(feed, steps_per_epoch=stop - state.step, callbacks=[monitor], shuffle=False, verbose=0)
        trainer.optimizer.finalize_variable_values(trainer.trainable_weights)
    update_model()
    if statistics_lag(recipe, stop):
        estimate_statistics(session.model, batches)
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
