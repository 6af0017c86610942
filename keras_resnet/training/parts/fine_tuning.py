"""`kr.FineTuning`: how the finetune recipe starts and ends its epochs, for a `model.fit` of the user's."""

from typing import Any

import keras
import numpy as np

from keras_resnet.console import note
from keras_resnet.data.dataset import digest
from keras_resnet.errors import UserError
from keras_resnet.inference.features import pooled_features
from keras_resnet.models.record import classifier_record, final_dense, networks_in, set_record
from keras_resnet.runtime.private import running_fit
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.tasks import ImageLevel, require
from keras_resnet.training.improvement import DECIDING_LOSS, LEAST_GAIN, calibrated_loss, has_improved
from keras_resnet.training.parts.dataset import Splits


class FineTuning(keras.callbacks.Callback):
    """Undo a `fit` unless it lowers the validation loss. If it does, calibrate the probabilities again.

    Straight after `fit_head`, training starts from a softer head, which leaves the other layers something to learn.
    It judges the weights that `fit` ends with, wherever it stands among the callbacks.
    `kept` says whether the result was kept. The model must end in a Dense layer, as for `fit_head`.

    Args:
        data: from `kr.dataset`, with a validation split.
    """

    def __init__(self, data: Splits) -> None:
        super().__init__()
        if not isinstance(data, Splits) or data.val is None:
            raise UserError("FineTuning takes what kr.dataset gives, with a validation split.")
        self.task = require(data.job.task, ImageLevel, "FineTuning")
        self.data, self.val = data, data.val.split
        self.kept: bool | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.data.check_fits(self.model)
        self._weights, self._before = self.model.get_weights(), self._loss(self._logits())[0]
        note(f"To be kept, this fit must lower {DECIDING_LOSS} from {self._before:.4f}.")
        self._thresholds = record.thresholds if (record := classifier_record(self.model)) else None
        dense = final_dense(self.model)[0]
        if soft := self.data.soft_heads.get(digest(dense.get_weights()[0].tobytes())):
            dense.set_weights([soft.kernel, soft.bias])
        if fit := running_fit():
            fit.callbacks.append(keras.callbacks.LambdaCallback(on_train_end=self._conclude))

    def on_train_end(self, logs: Any = None) -> None:
        # Already here, for the callbacks after this one that save or score the model.
        self._judge()
        if not running_fit():
            self._conclude(logs)

    def _conclude(self, logs: Any) -> None:
        """After all other callbacks, of which some set weights, as `EarlyStopping` does."""
        if self._state() != self._judged:
            self._judge()
        self.kept = has_improved(self._before, self._after)
        del self._weights
        if logs is not None:
            # For `Report`.
            logs["kept"] = self.kept

    def _judge(self) -> None:
        model, logits, thresholds = self.model, self._logits(), self._thresholds
        self._after, temperature = self._loss(logits)
        self.kept = self._before - self._after > LEAST_GAIN
        if self.kept:
            dense = final_dense(model)[0]
            dense.set_weights([weight / temperature for weight in dense.get_weights()])
            scored = self.task.activate(logits / temperature), self.task.targets(self.val.labels)
            thresholds = self.task.calibrated(*scored).get("thresholds")
        else:
            model.set_weights(self._weights)
        if record := classifier_record(model):
            for network in networks_in(model):
                set_record(network, record.replace(thresholds=thresholds))
        self._judged = self._state()

    def _state(self) -> list[str]:
        return [digest(weight.tobytes()) for weight in self.model.get_weights()]

    @own_random_state()
    def _logits(self) -> np.ndarray:
        kernel, bias = final_dense(self.model)[0].get_weights()
        return pooled_features(self.model, self.data.class_names.interface, self.val, bfloat16=False) @ kernel + bias

    def _loss(self, logits: np.ndarray) -> tuple[float, float]:
        return calibrated_loss(self.task, self.task.activate(logits), self.val.labels, balanced=True)
