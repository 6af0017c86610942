"""A trained model's scores and report, for a run and for a `model.fit` of the user's."""

import base64
import math
import os
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet.config.stored import RunRecord, library_versions
from keras_resnet.console import note, working
from keras_resnet.data.dataset import Split
from keras_resnet.errors import UserError
from keras_resnet.inference.explain import grad_cam
from keras_resnet.inference.load import load
from keras_resnet.inference.predictor import Predictor
from keras_resnet.models.introspection import networks_in
from keras_resnet.reports.drawing import Picture
from keras_resnet.reports.page import render, weakest_first, write_run_report
from keras_resnet.runs import CURVES_FILE, SEARCH_FILE, WINNER, Run, is_run
from keras_resnet.runtime.precision import runtime_of
from keras_resnet.runtime.private import running_fit
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.tasks import ImageLevel, Task, task_of
from keras_resnet.training.dataset import Splits, job_of
from keras_resnet.training.history import HistoryLog

SHOWN_MISTAKES = 12
SCORED_PARTS = ["val", "test"]
# For each scored part: the answers, and the images that they are for.
Scored = dict[str, tuple[np.ndarray, Split]]


def metrics_of(task: Task, scored: Scored, metric: str, *, calibrated_on_val: bool) -> dict[str, Any]:
    metrics: dict[str, Any] = {"metric": metric}
    for part, (answers, images) in scored.items():
        arguments = answers, task.targets(images.labels), images.groups
        scorer = task.for_validation(*arguments) if part == "val" and calibrated_on_val else task
        metrics[part] = scorer.score(*arguments)
        metrics |= {f"{part}_{key}": metrics[part][key] for key in task.metrics}
    return metrics


@working("Writing the report")
def write_report(
    log: HistoryLog, record: RunRecord, task: Task, predictor: Predictor, scored: Scored, **values: Any
) -> None:
    """Into the log's folder. It shows the last of the scored splits. `values` are for the template."""
    assert log.folder
    if part := next(reversed(scored), None):
        answers, images = scored[part]
        targets = task.targets(images.labels)
        values |= task.report_values(answers, targets, images)
        if isinstance(task, ImageLevel):
            mistakes = task.mistakes(answers, targets, SHOWN_MISTAKES)
            views = [predictor.view(images.image(each.index)) for each in mistakes]
            columns = np.array([each.column for each in mistakes])
            heats: Any = grad_cam(predictor.model, np.stack(views), columns) if mistakes else []
            values["mistakes"] = [
                (each, Picture(images.names[each.index], view, heat))
                for each, view, heat in zip(mistakes, views, heats, strict=True)
            ]
    won_search = log.folder.name == WINNER and log.folder.with_name(SEARCH_FILE).is_file()
    write_run_report(log.folder, record, log.rows, task=task, part=part, won_search=won_search, **values)


class TrainedRun(Run):
    """A run that shows as a card in a notebook."""

    def _repr_html_(self) -> str:
        task, curves, report = task_of(self.record.model), self.folder / CURVES_FILE, self.folder / "report.html"
        scores = self.metrics.get("test") or self.metrics.get("val")
        return render(
            "run_card.html",
            record=self.record,
            task=task,
            weakest=weakest_first(scores["classes"], task) if scores else [],
            curves=base64.b64encode(curves.read_bytes()).decode() if curves.is_file() else None,
            report=report if report.is_file() else None,
        )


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
        self.folder, self.data, self._job = Path(folder).expanduser(), data, job_of(data, "Report")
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
        assert self._log
        job, model, kept = self._job, self.model, (logs or {}).get("kept")
        if kept is not None:
            self._log.mark(self._first_row, phase="fine-tuning", kept=bool(kept))
        predictor, splits = load(model, class_names=self.data.class_names), job.data.splits
        parts = [part for part in SCORED_PARTS if part in splits]
        scored = {part: (predictor.predict(splits[part]), splits[part]) for part in parts}
        self.metrics = metrics_of(predictor.task, scored, job.metric, calibrated_on_val=bool(kept))
        record = RunRecord(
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
        write_report(self._log, record, predictor.task, predictor, scored, own_fit=own_fit)
        note(f"Report: {self.folder / 'report.html'}")


def _plain(name: str) -> str:
    prefix = "val_" if name.startswith("val_") else ""
    aliases = ("acc", "sparse_categorical_accuracy", "categorical_accuracy", "binary_accuracy")
    return f"{prefix}accuracy" if name.removeprefix(prefix) in aliases else name
