"""A search's folder as a `keras_tuner.Tuner`."""

import os
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial

from keras_resnet.config.search import SearchSettings
from keras_resnet.config.stored import RunRecord
from keras_resnet.errors import UserError
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.runs import MODEL_FILE, RUN_FILE, SEARCH_FILE, WINNER, Run
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.search.hypermodel import default_learning_rate
from keras_resnet.search.oracle import ResultsOracle
from keras_resnet.search.results import point_row
from keras_resnet.search.space import recorded_point
from keras_resnet.search.store import SearchStore, TrialSpec
from keras_resnet.search.trials import PROJECT, search_space
from keras_resnet.tasks import scoring_of, task_of


def load_tuner(folder: str | os.PathLike[str]) -> keras_tuner.Tuner:
    """Open the folder of a search, finished or not, for `results_summary`, `get_best_models` and the like.

    Nothing is written, unless you call the tuner's `save`.
    """
    store = SearchStore(Path(folder).expanduser())
    if not (store.folder / SEARCH_FILE).is_file():
        raise UserError(f"{store.folder} holds no search. Give the folder that was --out of `keras-resnet tune`.")
    return SearchTuner(recorded_oracle(store))


def recorded_oracle(store: SearchStore) -> ResultsOracle:
    record = store.read()
    if record.result:
        rows, winner = record.result["trials"], record.result["best"]
        oracle = ResultsOracle(search_space(rows), f"val_{scoring_of(record.result)[1]}", store, winner["name"])
    else:
        settings = SearchSettings.of({name: value for name, value in record.settings.items() if value is not None})
        runs = {path.parent.name: RunRecord.read(path) for path in sorted(store.folder.glob(f"trials/*/{RUN_FILE}"))}
        if not runs:
            raise UserError(f"The search in {store.folder} has begun no trial yet.")
        key = f"val_{record.metric or task_of(next(iter(runs.values()))).metric}"
        points = [recorded_point(name, run.settings, settings) for name, run in runs.items() if "-repeat" not in name]
        rows = [point_row(point, settings, store, key) for point in points]
        oracle = ResultsOracle(search_space(rows), key, store)
    for row in rows:
        oracle.add(row)
    return oracle


def _compiled(model: keras.Model, record: RunRecord) -> keras.Model:
    """Keras Tuner's models come ready for `fit` and `evaluate`."""
    optimizer = keras.optimizers.Adam(default_learning_rate(pretrained=bool(record.settings.weights)))
    model.compile(optimizer, **task_of(record).compile_arguments())
    return model


class TrialNetworks(keras_tuner.HyperModel):
    """Builds the network of a trial anew: with its pretrained weights, if it had any, and an untrained classifier."""

    def __init__(self, oracle: ResultsOracle) -> None:
        super().__init__()
        self.oracle = oracle

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        name = next(
            (name for name, trial in self.oracle.trials.items() if trial.hyperparameters.values == hp.values), ""
        )
        path = self.oracle.store.run_folder(TrialSpec(name)) / RUN_FILE
        if not name or not path.is_file():
            raise UserError(f"The search has not trained {hp.values}. kr.ResNetHyperModel builds any network.")
        record = RunRecord.read(path)
        model = task_of(record).build(record.model_record)
        if record.settings.weights:
            open_weights(record.settings.weights).load_into(model, head=False)
        return _compiled(model, record)


class SearchTuner(keras_tuner.Tuner):
    def __init__(self, oracle: ResultsOracle) -> None:
        self.store = oracle.store
        super().__init__(oracle, directory=str(self.store.folder), project_name=PROJECT)
        # Keras Tuner would build a network to learn the space, and in a cluster would ask the chief for trials.
        self.oracle, self.hypermodel = oracle, TrialNetworks(oracle)

    @property
    def project_dir(self) -> str:
        """Keras Tuner's own would make a folder, and the search's may be read-only."""
        return str(self.store.folder)

    def get_trial_dir(self, trial_id: str) -> str:
        """The trial's run, which serves as a MODEL."""
        return str(self.store.run_folder(TrialSpec(trial_id)))

    def get_best_models(self, num_models: int = 1) -> list[keras.Model]:
        """The best first. A trial that was stopped early has no model, so there may be fewer."""
        ranked = self.oracle.get_best_trials(len(self.oracle.trials))
        kept = [trial for trial in ranked if (self._run_folder(trial) / MODEL_FILE).is_file()]
        return [self.load_model(trial) for trial in kept[:num_models]]

    @own_random_state()
    def load_model(self, trial: Trial) -> keras.Model:
        run = Run.open(self._run_folder(trial))
        return _compiled(run.load_model(), run.record)

    def run_trial(self, trial: Trial, *args: Any, **kwargs: Any) -> None:
        self.search()

    def search(self, *args: Any, **kwargs: Any) -> None:
        raise UserError(f"This tuner reads a search. To go on with it, call kr.tune again on {self.store.folder}.")

    def save(self) -> None:
        self.oracle.save()

    def reload(self) -> None:
        """Take in the trials that have ended since."""
        self.oracle = self.hypermodel.oracle = recorded_oracle(self.store)

    def _run_folder(self, trial: Trial) -> Path:
        winner = self.store.folder / WINNER
        won = trial.trial_id == self.oracle.winner and (winner / MODEL_FILE).is_file()
        return winner if won else Path(self.get_trial_dir(trial.trial_id))
