"""A search's results as Keras Tuner trials, and as the project folder that Keras Tuner and TensorBoard read."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_resnet.config.search import DIMENSIONS
from keras_resnet.files import replacing, write_text
from keras_resnet.runtime.private import write_event
from keras_resnet.search.results import Row
from keras_resnet.search.store import SearchStore, TrialSpec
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


def as_trial(row: Row, space: keras_tuner.HyperParameters, key: str, store: SearchStore) -> Trial:
    """One trial for a point. Its seeds are Keras Tuner's executions, and its epochs are the steps."""
    trial = Trial(with_values(space, row), row["name"], STATUSES[row["status"]], row.get("cause"))

    def record(name: str, value: float, step: int) -> None:
        if not trial.metrics.exists(name):
            trial.metrics.register(name, "min" if name in COSTS or name.endswith("loss") else "max")
        trial.metrics.update(name, value, step)

    scores = row.get(f"{key}_by_seed", [])
    for repeat in range(len(scores)):
        for step, epoch in enumerate(read_history(store.run_folder(TrialSpec(row["name"], repeat)))):
            trial.best_step = max(trial.best_step, step)
            # The objective is the finished model's score alone. The best of its epochs would flatter it.
            for name in sorted(epoch.keys() - {"epoch", "learning_rate", key}):
                record(name, epoch[name], step)
    for name, value in [*((key, score) for score in scores), *((name, row.get(name)) for name in COSTS)]:
        if value is not None:
            record(name, value, trial.best_step)
    trial.score = row[key]
    if row["status"] == "stopped":
        trial.message = f"Stopped at {row['percent_trained']}% of its schedule."
    return trial


def write_trial(project: Path, trial: Trial, key: str) -> None:
    """Keras Tuner's own `save` writes in place, so a kill would leave half a file."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    folder = project / f"trial_{trial.trial_id}"
    write_text(folder / "trial.json", json.dumps(trial.get_state()))
    if trial.score is None:
        return
    # A running TensorBoard reads each file once, so a later score needs a file whose name sorts later.
    seeds = len(trial.metrics.get_history(key)[-1].value)
    events = folder / f"events.out.tfevents.{trial.best_step:06}.{seeds:03}"
    if not events.exists():
        last = [{"tag": name, "simple_value": trial.metrics.get_last_value(name)} for name in trial.metrics.metrics]
        with replacing(events) as scratch, scratch.open("wb") as file:
            write_event(file, wall_time=time.time(), file_version="brain.Event:2")
            write_event(file, wall_time=time.time(), summary=hparams_pb(trial.hyperparameters.values, trial.trial_id))
            write_event(file, wall_time=time.time(), step=trial.best_step + 1, summary={"value": last})


def write_project(project: Path, oracle: keras_tuner.Oracle, trials: Sequence[Trial]) -> None:
    for trial in trials:
        write_trial(project, trial, oracle.objective.name)
    write_text(project / "oracle.json", json.dumps(oracle.get_state()))
    # A stock tuner reloads a project only if its own, empty, state is there.
    write_text(project / "tuner0.json", "{}")
