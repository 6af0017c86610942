"""A search's results as Keras Tuner sees them: trials, a project folder that TensorBoard reads too, and a `Tuner`."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from keras_resnet.config.search import DIMENSIONS, SearchRecord, SearchSettings
from keras_resnet.config.stored import RunRecord
from keras_resnet.errors import UserError
from keras_resnet.files import replacing, write_text
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.runs import MODEL_FILE, RUN_FILE, SEARCH_FILE, WINNER, Run
from keras_resnet.runtime.private import write_event
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.search.hypermodel import default_learning_rate
from keras_resnet.search.results import Row, SearchStore, TrialSpec
from keras_resnet.search.space import TRIALS, recorded_point
from keras_resnet.tasks import scoring_of, task_of
from keras_resnet.training.history import read_history

# Keras Tuner's `project_name`, where its `directory` is the search's folder.
PROJECT = "tuner"
STATUSES = {
    "completed": TrialStatus.COMPLETED,
    "stopped": TrialStatus.STOPPED,
    "out_of_time": TrialStatus.STOPPED,
    "failed": TrialStatus.FAILED,
    # As Keras Tuner marks a model over its `max_model_size`.
    "ruled_out": TrialStatus.FAILED,
}
COSTS = ("parameters", "multiply_adds", "latency_ms", "train_seconds")


def search_space(points: Iterable[Mapping[str, Any]]) -> keras_tuner.HyperParameters:
    """A `Choice` for each dimension, from the points' values or from rows of results."""
    space, points = keras_tuner.HyperParameters(), list(points)
    for name in DIMENSIONS.values():
        if values := sorted({point[name] for point in points if name in point}):
            space.Choice(name, values)
    return space


def with_values(space: keras_tuner.HyperParameters, values: Mapping[str, Any]) -> keras_tuner.HyperParameters:
    chosen = space.copy()
    chosen.values = {name: values[name] for name in space.values if name in values}
    return chosen


class ResultsOracle(keras_tuner.Oracle):
    """Holds a trial for each point that has a result, and ranks them as the search does."""

    def __init__(self, store: SearchStore, points: Iterable[Mapping[str, Any]], winner: str | None = None) -> None:
        self.store, self.winner = store, winner
        self.rows: dict[str, Row] = {}
        objective = keras_tuner.Objective(store.key, self._direction(store.key))
        # Without a seed, Keras Tuner would draw one from the caller's random state.
        super().__init__(objective, hyperparameters=search_space(points), seed=1)

    def _direction(self, name: str) -> str:
        errors = [key for key, metric in self.store.task.metrics.items() if metric.sign < 0]
        return "min" if name.removeprefix("val_") in (*errors, *COSTS, "loss") else "max"

    def add(self, row: Row) -> None:
        """A point is one trial. Its seeds are Keras Tuner's executions, and its epochs are the steps."""
        if row["status"] == "not_tried":
            return
        point, key = row["name"], self.store.key
        stopped = row["status"] == "stopped"
        message = f"Stopped at {row['percent_trained']}% of its schedule." if stopped else row.get("cause")
        trial = Trial(with_values(self.hyperparameters, row), point, STATUSES[row["status"]], message)
        trial.score, scores = row[key], row.get(f"{key}_by_seed", [])

        def record(name: str, value: float, step: int) -> None:
            if not trial.metrics.exists(name):
                trial.metrics.register(name, self._direction(name))
            trial.metrics.update(name, value, step)

        for repeat in range(len(scores)):
            for step, epoch in enumerate(read_history(self.store.run_folder(TrialSpec(point, repeat).run))):
                trial.best_step = max(trial.best_step, step)
                # The objective is the finished model's score alone. The best of its epochs would flatter it.
                for name in sorted(epoch.keys() - {"epoch", "learning_rate", key}):
                    record(name, epoch[name], step)
        for name, value in [*((key, score) for score in scores), *((name, row.get(name)) for name in COSTS)]:
            if value is not None:
                record(name, value, trial.best_step)
        self.rows[point], self.trials[point] = row, trial
        self.start_order, self.end_order = list(self.trials), list(self.trials)

    def get_best_trials(self, num_trials: int = 1) -> list[Trial]:
        """The winner first. Keras Tuner's own pads its list with failed trials, and ignores the search's tie-breaks."""
        names = [row["name"] for row in self.store.ranked(self.rows.values())]
        return [self.trials[name] for name in sorted(names, key=lambda name: name != self.winner)[:num_trials]]

    def save(self, trials: Iterable[Trial] | None = None) -> None:
        """Keras Tuner's own `save` writes in place, so a kill would leave half a file."""
        project = self.store.folder / PROJECT
        for trial in self.trials.values() if trials is None else trials:
            path, state = project / f"trial_{trial.trial_id}" / "trial.json", json.dumps(trial.get_state())
            if not path.exists() or path.read_text() != state:
                if trial.score is not None:
                    _write_hparams(path.parent, trial)
                write_text(path, state)
        write_text(project / "oracle.json", json.dumps(self.get_state()))
        # A stock tuner reloads a project only if its own, empty, state is there.
        write_text(project / "tuner0.json", "{}")


def _write_hparams(folder: Path, trial: Trial) -> None:
    """The trial's line in TensorBoard's HParams view."""
    last = [{"tag": name, "simple_value": trial.metrics.get_last_value(name)} for name in trial.metrics.metrics]
    # A running TensorBoard reads each file once, so a later score needs a file whose name sorts later.
    with replacing(folder / f"events.out.tfevents.{time.time_ns()}") as scratch, scratch.open("wb") as file:
        write_event(file, wall_time=time.time(), file_version="brain.Event:2")
        for summary in hparams_pb(trial.hyperparameters.values, trial.trial_id), {"value": last}:
            write_event(file, wall_time=time.time(), step=trial.best_step + 1, summary=summary)


def recorded_oracle(folder: Path) -> ResultsOracle:
    record = SearchRecord.read(folder / SEARCH_FILE)
    settings = SearchSettings.of({name: value for name, value in record.settings.items() if value is not None})
    if record.result:
        task, metric = scoring_of(record.result)
        store = SearchStore(folder, settings, task, task.metrics[metric])
        rows, winner = record.result["trials"], record.result["best"]["name"]
    else:
        runs = {path.parent.name: RunRecord.read(path) for path in sorted(folder.glob(f"{TRIALS}/*/{RUN_FILE}"))}
        if not runs:
            raise UserError(f"The search in {folder} has begun no trial yet.")
        task = type(task_of(next(iter(runs.values())).model))
        store = SearchStore(folder, settings, task, task.metrics[record.metric or task.metric])
        points = [recorded_point(name, run.settings, settings) for name, run in runs.items() if "-repeat" not in name]
        rows, winner = [store.row(point) for point in points], None
    oracle = ResultsOracle(store, rows, winner)
    for row in rows:
        oracle.add(row)
    return oracle


def load_tuner(folder: str | os.PathLike[str]) -> keras_tuner.Tuner:
    """Open the folder of a search, finished or not, for `results_summary`, `get_best_models` and the like.

    Nothing is written, unless you call the tuner's `save`.
    """
    if not ((folder := Path(folder).expanduser()) / SEARCH_FILE).is_file():
        raise UserError(f"{folder} holds no search. Give the folder that was --out of `keras-resnet tune`.")
    return SearchTuner(folder)


class SearchTuner(keras_tuner.Tuner):
    def __init__(self, folder: Path) -> None:
        self.folder, oracle = folder, recorded_oracle(folder)
        super().__init__(oracle, directory=str(folder), project_name=PROJECT)
        # Keras Tuner would build a network to learn the space, and in a cluster would ask the chief for trials.
        self.oracle, self.hypermodel = oracle, keras_tuner.HyperModel()
        self.hypermodel.build = self._untrained_model

    @property
    def project_dir(self) -> str:
        """Keras Tuner's own would make a folder, and the search's may be read-only."""
        return str(self.folder)

    def get_trial_dir(self, trial_id: str) -> str:
        """The trial's run, which serves as a MODEL."""
        return str(self.folder / TRIALS / trial_id)

    def get_best_models(self, num_models: int = 1) -> list[keras.Model]:
        """The best first. A trial that was stopped early has no model, so there may be fewer."""
        ranked = self.oracle.get_best_trials(len(self.oracle.trials))
        kept = [trial for trial in ranked if (self._run_folder(trial) / MODEL_FILE).is_file()]
        return [self.load_model(trial) for trial in kept[:num_models]]

    @own_random_state()
    def load_model(self, trial: Trial) -> keras.Model:
        run = Run.open(self._run_folder(trial))
        return _compiled(run.load_model(), run.record)

    def search(self, *args: Any, **kwargs: Any) -> None:
        raise UserError(f"This tuner reads a search. To go on with it, call kr.tune again on {self.folder}.")

    run_trial = search

    def save(self) -> None:
        self.oracle.save()

    def reload(self) -> None:
        """Take in the trials that have ended since."""
        self.oracle = recorded_oracle(self.folder)

    def _run_folder(self, trial: Trial) -> Path:
        won = trial.trial_id == self.oracle.winner and (self.folder / WINNER / MODEL_FILE).is_file()
        return self.folder / WINNER if won else self.folder / TRIALS / trial.trial_id

    def _untrained_model(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """A trial's network anew: with its pretrained weights, if it had any, and an untrained head."""
        names = [name for name, trial in self.oracle.trials.items() if trial.hyperparameters.values == hp.values]
        if not names or not (path := self.folder / TRIALS / names[0] / RUN_FILE).is_file():
            raise UserError(f"The search has not trained {hp.values}. kr.ResNetHyperModel builds any network.")
        record = RunRecord.read(path)
        model = task_of(record.model).build(record.model)
        if record.settings.weights:
            open_weights(record.settings.weights).load_into(model, head=False)
        return _compiled(model, record)


def _compiled(model: keras.Model, record: RunRecord) -> keras.Model:
    """Keras Tuner's models come ready for `fit` and `evaluate`."""
    optimizer = keras.optimizers.Adam(default_learning_rate(pretrained=bool(record.settings.weights)))
    model.compile(optimizer, **task_of(record.model).compile_arguments())
    return model
