"""The user's Keras callbacks in `train`. Keras sees one long epoch there, so the real epochs are announced here."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_resnet.config.recipe import Recipe
from keras_resnet.errors import UserError

_SCHEDULED = "the recipe's schedule sets the learning rate. Give learning_rate, or use kr.dataset with your own fit"
REFUSED = {
    keras.callbacks.LearningRateScheduler: _SCHEDULED,
    keras.callbacks.ReduceLROnPlateau: _SCHEDULED,
    keras.callbacks.BackupAndRestore: "a run resumes by itself when the same call is repeated",
    keras.callbacks.SwapEMAWeights: "weight_averaging does that",
}


def checked_callbacks(callbacks: Any) -> tuple[keras.callbacks.Callback, ...]:
    listed = tuple(callbacks) if isinstance(callbacks, list | tuple) else () if callbacks is None else (callbacks,)
    for callback in listed:
        if not isinstance(callback, keras.callbacks.Callback):
            raise UserError(f"callbacks must be instances of keras.callbacks.Callback, not {callback!r}.")
        for kind, reason in REFUSED.items():
            if isinstance(callback, kind):
                raise UserError(f"train can't take {kind.__name__}: {reason}.")
    return listed


class UserCallbacks:
    """They see the float32 network, whose weights are brought up to date at the end of each epoch."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], model: keras.Model, recipe: Recipe) -> None:
        self.model, self.per_epoch = model, recipe.steps_per_epoch
        # Keras's callbacks read these, which only `compile` and `fit` would set.
        model.stop_training, model.optimizer = False, None
        self.all = keras.callbacks.CallbackList(list(callbacks))
        self.all.set_model(model)
        self.all.set_params({"epochs": recipe.epochs, "steps": recipe.steps_per_epoch, "verbose": 0})
        self.in_epoch = False
        self.logs: dict[str, float] = {}
        self.all.on_train_begin()

    @property
    def want_to_stop(self) -> bool:
        return self.model.stop_training

    def before_steps(self, first: int) -> None:
        epoch, batch = divmod(first, self.per_epoch)
        if not self.in_epoch:
            self.in_epoch = True
            self.all.on_epoch_begin(epoch)
        self.all.on_train_batch_begin(batch)

    def after_steps(self, done: int, logs: dict[str, float]) -> None:
        self.all.on_train_batch_end((done - 1) % self.per_epoch, logs)

    def after_epoch(self, done: int, row: dict[str, float]) -> None:
        self.in_epoch, self.logs = (
            False,
            {name: value for name, value in row.items() if name not in ("step", "seconds")},
        )
        self.all.on_epoch_end((done - 1) // self.per_epoch, self.logs)

    def finish(self) -> None:
        self.all.on_train_end(self.logs)
