"""Train a network into a run folder, or go on with the run that is there."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from keras_resnet.config.arguments import TrainArguments
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.stored import RunRecord
from keras_resnet.console import note
from keras_resnet.data.dataset import Split
from keras_resnet.data.sources import DataLike
from keras_resnet.errors import Diverged
from keras_resnet.runs import RUN_FILE, Run, claimed, scratch
from keras_resnet.runtime.devices import find_devices
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.training import checkpoint, results
from keras_resnet.training.callbacks import checked_callbacks
from keras_resnet.training.job import Job, make_job, starting_weights
from keras_resnet.training.own_weights import with_weights_on_disk
from keras_resnet.training.preparation import open_training_data, prepare_data
from keras_resnet.training.resuming import start_run
from keras_resnet.training.trainer import Trainer


@own_random_state()
def train(
    data: DataLike,
    out: str | os.PathLike[str],
    *,
    config: str | Path | None = None,
    callbacks: Sequence[Any] | None = None,
    **settings: Unpack[TrainArguments],
) -> Run:
    """Train on DATA and keep the result in the folder `out`. The same call again resumes.

    `settings` are the flags of `keras-resnet train`, with underscores, and override the `config` file.
    Keras `callbacks` follow the epochs of gradient descent, and can stop them.
    """
    listeners = checked_callbacks(callbacks)
    chosen = TrainSettings.gather(config, with_weights_on_disk(settings, out))
    folder, devices = Path(out).expanduser(), find_devices()
    dataset = open_training_data(folder, data, chosen)
    earlier = Run.begun(folder)
    weights = starting_weights(chosen, dataset, earlier.record.settings if earlier else None)
    if devices.host > 0:
        # Other hosts train beside the first, which alone writes to the folder.
        with tempfile.TemporaryDirectory() as temporary:
            job = make_job(weights, prepare_data(dataset, weights, chosen, folder, Path(temporary)), chosen)
            job, record = start_run(replace(job, callbacks=listeners), folder)
            if record.status != "finished":
                Trainer(job, folder, Path(temporary), record.runtime).train()
    else:
        with claimed(folder, RUN_FILE), scratch(folder) as cache:
            dataset = prepare_data(dataset, weights, chosen, folder, cache)
            run_job(replace(make_job(weights, dataset, chosen), callbacks=listeners), folder, cache)
    devices.wait_for_all_hosts("finished")
    return Run.open(folder)


def run_job(job: Job, folder: Path, cache: Path) -> Run:
    """Train to the end, score the test split once, and write the model and its report. The caller holds the lock."""
    job, record = start_run(job, folder)
    if record.status == "finished":
        note(f"{folder} is already finished.")
    else:
        trainer, record, probabilities = _train_and_score(job, record, folder, cache, ("val", "test"))
        results.save_model(trainer, record)
        results.save_familiarity(trainer)
        results.write_report(trainer, record, probabilities)
        record.write(folder / RUN_FILE)
    checkpoint.remove_all(folder, job.plan.recipe)
    return Run(folder, record)


def run_trial(job: Job, folder: Path, cache: Path, fraction: float = 1) -> tuple[dict[str, Any], np.ndarray, Split]:
    """Train a fraction of the schedule, without test data. Give the metrics, and validation's outputs and images."""
    job, record = start_run(job, folder)
    stop = max(1, round(fraction * job.plan.recipe.steps))
    trainer, record, probabilities = _train_and_score(job, record, folder, cache, ("val",), stop)
    if fraction == 1:
        results.save_model(trainer, record)
        record.write(folder / RUN_FILE)
    return record.metrics | {"steps": stop}, probabilities["val"], trainer.scored["val"]


def _train_and_score(
    job: Job, record: RunRecord, folder: Path, cache: Path, parts: tuple[str, ...], stop: int | None = None
) -> tuple[Trainer, RunRecord, dict[str, np.ndarray]]:
    trainer = Trainer(job, folder, cache, record.runtime)
    try:
        seconds = trainer.train(stop)
        return trainer, *results.score(trainer, record, parts, seconds)
    except Diverged as error:
        record.replace(status="failed", failure=str(error)).write(folder / RUN_FILE)
        raise
