"""`kr.Report`: the history and report of a run, from a `model.fit` of the user's."""

import math
import os
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet.config.stored import RunRecord, library_versions
from keras_resnet.console import note
from keras_resnet.errors import UserError
from keras_resnet.inference.load import load
from keras_resnet.models.record import networks_in
from keras_resnet.runs import is_run
from keras_resnet.runtime.precision import runtime_of
from keras_resnet.runtime.private import running_fit
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.training.history import HistoryLog
from keras_resnet.training.parts.dataset import Splits
from keras_resnet.training.results import scored_values


class Report(keras.callbacks.Callback):
    """Write `history.csv` and TensorBoard events after each epoch, and `report.html` when `fit` ends.

    The report scores the model that `fit` ends with, wherever this stands among the callbacks. Given to a
    second `fit`, the same callback continues its curves. `metrics` has the scores, as a run's has.

    Args:
        folder: where the files go.
        data: from `kr.dataset`. Its validation and test splits are scored.
    """

    def __init__(self, folder: str | os.PathLike[str], data: Splits) -> None:
        super().__init__()
        if not isinstance(data, Splits):
            raise UserError("Report takes what kr.dataset gives: kr.Report(folder, kr.dataset(DATA)).")
        self.folder, self.data = Path(folder).expanduser(), data
        if is_run(self.folder):
            raise UserError(f"{self.folder} holds a run or a search, whose report would be lost. Give another folder.")
        self.metrics: dict[str, Any] = {}
        self._log: HistoryLog | None = None
        self._seconds = 0.0

    def on_train_begin(self, logs: Any = None) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._log = self._log or HistoryLog(self.folder)
        self._first_row = len(self._log.rows)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._began = time.monotonic()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        assert self._log
        self._seconds += time.monotonic() - self._began
        # Keras logs a metric under the name that it was given by, such as "sparse_categorical_accuracy".
        row = {_plain(name): float(value) for name, value in (logs or {}).items() if np.ndim(value) == 0}
        self._log.add(row | {"step": int(self.model.optimizer.iterations), "seconds": round(self._seconds, 2)})

    def on_train_end(self, logs: Any = None) -> None:
        if fit := running_fit():
            fit.callbacks.append(keras.callbacks.LambdaCallback(on_train_end=self._write))
        else:
            self._write(logs)

    @own_random_state()
    def _write(self, logs: Any) -> None:
        from keras_resnet.reports.run_report import write_run_report

        assert self._log
        if logs and "kept" in logs:
            self._log.mark(self._first_row, phase="fine-tuning", kept=bool(logs["kept"]))
        job, model = self.data.job, self.model
        classifier = load(model, class_names=self.data.class_names)
        task, splits = classifier.task, job.data.splits
        probabilities = {part: classifier.predict(splits[part]) for part in ("val", "test") if part in splits}
        scores = {
            part: task.score(each, task.targets(splits[part].labels), splits[part].groups)
            for part, each in probabilities.items()
        }
        self.metrics = scores | {"metric": job.metric}
        self.metrics |= {f"{part}_{key}": each[key] for part, each in scores.items() for key in task.metrics}
        part = next(reversed(probabilities), None)
        values = scored_values(task, classifier, model, splits[part], probabilities[part]) if part else {}
        record = RunRecord(
            **dict(classifier.interface),
            status="finished",
            settings=job.plan,
            data=job.data.record(),
            runtime=runtime_of(next(iter(networks_in(model)), model), bool(model.jit_compile)),
            versions=library_versions(),
            metrics=self.metrics,
        )
        own_fit = {
            "model": model.name,
            "optimizer": type(model.optimizer).__name__,
            "trainable_parameters": sum(math.prod(weight.shape) for weight in model.trainable_weights),
            "batch_size": job.plan.recipe.batch_size,
            "preprocessing": self.data.preprocessing.model_dump(mode="json"),
        }
        write_run_report(
            self.folder, record, self._log.rows, task=task, part=part, won_search=False, own_fit=own_fit, **values
        )
        note(f"Report: {self.folder / 'report.html'}")


def _plain(name: str) -> str:
    prefix = "val_" if name.startswith("val_") else ""
    aliases = ("acc", "sparse_categorical_accuracy", "categorical_accuracy", "binary_accuracy")
    return f"{prefix}accuracy" if name.removeprefix(prefix) in aliases else name
