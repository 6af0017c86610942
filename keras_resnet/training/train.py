"""Train a network into a run folder, or go on with the run that is there."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet.config.record import differences
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.stored import RunRecord, library_versions
from keras_resnet.console import note
from keras_resnet.data.copies import TrainingImages
from keras_resnet.data.sources import DataLike
from keras_resnet.errors import Diverged, UserError
from keras_resnet.files import replacing, write_text
from keras_resnet.models.precision import choose_runtime
from keras_resnet.runs import (
    MANIFEST_FILE,
    MODEL_FILE,
    RUN_FILE,
    SPLIT_FILE,
    TRAINING_IMAGES_FILE,
    Run,
    claimed,
    refuse,
    scratch,
)
from keras_resnet.training import checkpoint, results
from keras_resnet.training.batches import AugmentedBatches
from keras_resnet.training.devices import find_devices
from keras_resnet.training.head_start import give_head_start
from keras_resnet.training.history import HistoryLog
from keras_resnet.training.job import Job, choose_network, make_job
from keras_resnet.training.loop import fit
from keras_resnet.training.preparation import open_for, prepare_data
from keras_resnet.training.session import Session


def train(data: DataLike, out: str | os.PathLike[str], *, config: str | Path | None = None, **settings: Any) -> Run:
    """Train on DATA and keep the result in the folder `out`. The same call again resumes.

    `settings` are the flags of `keras-resnet train`, with underscores, and override the `config` file.
    """
    chosen = TrainSettings.gather(config, settings)
    folder, devices = Path(out).expanduser(), find_devices()
    dataset = open_for(folder, data, chosen)
    network = choose_network(chosen, dataset)
    if devices.host > 0:
        with tempfile.TemporaryDirectory() as cache:
            job = make_job(network, prepare_data(dataset, network, chosen, folder, Path(cache)), chosen)
            return _follow(job, folder, Path(cache))
    with claimed(folder, RUN_FILE), scratch(folder) as own_cache:
        run = run_job(
            make_job(network, prepare_data(dataset, network, chosen, folder, own_cache), chosen), folder, own_cache
        )
    devices.wait_for_all_hosts("finished")
    return run


def run_job(job: Job, folder: Path, cache: Path) -> Run:
    """Train to the end, score the test split once, and write the model and its report. The caller holds the lock."""
    record = _begin(job, folder)
    if record.status == "finished":
        note(f"{folder} is already finished.")
    else:
        with _trained(job, folder, cache, record) as (session, seconds):
            metrics, guesses = results.measure(session, ("val", "test"), seconds)
        record = record.but(status="finished", metrics=metrics)
        results.save_model(session)
        results.write_report(session, record, guesses)
        record.write(folder / RUN_FILE)
    checkpoint.remove_all(folder)
    return Run(folder, record)


def run_trial(job: Job, folder: Path, cache: Path, share: float = 1) -> tuple[dict[str, Any], np.ndarray]:
    """Train through a share of the schedule without a look at test data. Give the metrics, and each validation hit."""
    record = _begin(job, folder)
    with _trained(job, folder, cache, record, share) as (session, seconds):
        metrics, guesses = results.measure(session, ("val",), seconds)
    if share == 1:
        results.save_model(session)
        record.but(status="finished", metrics=metrics).write(folder / RUN_FILE)
    return metrics, guesses["val"].argmax(1) == job.data.splits["val"].labels


def steps_at(job: Job, share: float) -> int:
    return max(1, round(share * job.plan.recipe.steps))


def _describe(job: Job) -> RunRecord:
    devices = find_devices()
    if job.plan.recipe.batch_size % devices.count:
        raise UserError(
            f"A batch of {job.plan.recipe.batch_size} can't be shared by {devices.count} devices. Set --batch-size."
        )
    return RunRecord(
        given_settings=tuple(job.settings.given(TrainSettings)),
        settings=job.plan,
        class_names=job.data.class_names,
        preprocessing=job.plan.preprocessing,
        data=job.data.record(),
        weights_licence=job.weights.licence if job.weights else None,
        runtime=choose_runtime(job.settings.precision, job.settings.xla).but(
            devices=devices.count, hosts=devices.hosts
        ),
        versions=library_versions(),
    )


def _begin(job: Job, folder: Path) -> RunRecord:
    record = _describe(job)
    if (folder / RUN_FILE).exists():
        earlier = RunRecord.read(folder / RUN_FILE)
        refuse(folder, _changes(earlier, record))
        if earlier.status == "finished" and (folder / MODEL_FILE).exists():
            if not zipfile.is_zipfile(folder / MODEL_FILE):
                raise UserError(f"{folder / MODEL_FILE} is damaged. Delete it, and the same command trains it again.")
            return earlier
        if earlier.status == "finished":
            note(f"{folder / MODEL_FILE} is missing, so the run is trained again.")
    record.write(folder / RUN_FILE)
    train = job.data.splits["train"]
    with replacing(folder / TRAINING_IMAGES_FILE) as path:
        (TrainingImages(train.signatures, frozenset(train.groups)) | job.data.inherited).write(path)
    write_text(folder / MANIFEST_FILE, json.dumps(job.data.files))
    names = {part: split.names.tolist() for part, split in job.data.splits.items() if part != "test"}
    write_text(folder / SPLIT_FILE, json.dumps(names, ensure_ascii=False))
    plan, recipe = job.plan, job.plan.recipe
    counts = ", ".join(f"{count} {part}" for part, count in record.data.counts.items())
    note(f"Data: {counts}; {len(record.class_names)} classes; {plan.preprocessing.describe()}")
    note(
        f"Training {plan.architecture.name}, shortcut {plan.architecture.shortcut}, from {plan.weights or 'scratch'}: "
        f"recipe {recipe.name}, {recipe.epochs} epochs, batch {recipe.batch_size}, {'' if recipe.flip else 'no '}flips"
    )
    note(f"Running {record.runtime.describe()}")
    return record


def _changes(earlier: RunRecord, now: RunRecord) -> list[str]:
    """What keeps a run from resuming: the settings that the user changed, or else the values derived from them."""
    derived = differences(
        earlier.settings.identity() | earlier.data.identity(), now.settings.identity() | now.data.identity()
    )
    before, after = earlier.settings.as_settings(), now.settings.as_settings()
    given = [name for name in before if name in earlier.given_settings + now.given_settings]
    return derived and (
        differences({name: before[name] for name in given}, {name: after[name] for name in given}) or derived
    )


@contextmanager
def _trained(
    job: Job, folder: Path, cache: Path, record: RunRecord, share: float = 1
) -> Iterator[tuple[Session, float]]:
    devices = find_devices()
    keras.utils.set_random_seed(job.plan.seed)
    model = job.build()
    model.jit_compile = record.runtime.xla
    if job.weights:
        job.weights.load_into(model, head=job.weights.class_names == job.data.class_names)
    elif job.plan.recipe.head_start:
        give_head_start(model, job.plan, job.data.splits["train"])
    try:
        session = Session(
            job, folder, record.runtime, devices, model, HistoryLog(folder if devices.host == 0 else None)
        )
        if job.plan.recipe.name == "finetune":
            from keras_resnet.training.finetune import finetune

            seconds = finetune(session, cache)
        else:
            classes = len(job.data.class_names)
            batches = AugmentedBatches(job.data.splits["train"], classes, job.plan, devices.host, devices.hosts)
            seconds = fit(session, batches, stop=steps_at(job, share)).seconds
        yield session, seconds
    except Diverged as error:
        if devices.host == 0:
            record.but(status="failed", failure=str(error)).write(folder / RUN_FILE)
        raise


def _follow(job: Job, folder: Path, cache: Path) -> Run:
    """Train beside the first host, which alone writes to the folder."""
    if not ((folder / RUN_FILE).exists() and RunRecord.read(folder / RUN_FILE).status == "finished"):
        with _trained(job, folder, cache, _describe(job)):
            pass
    find_devices().wait_for_all_hosts("finished")
    return Run.open(folder)
