"""Train a network into a run folder, or go on with the run that is there."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet import runs
from keras_resnet.config.architecture import NetworkOptions
from keras_resnet.config.record import differences
from keras_resnet.config.settings import PHOTO_NETWORK, TrainSettings
from keras_resnet.config.sketch import Sketch, joined
from keras_resnet.config.stored import RunRecord, library_versions
from keras_resnet.console import note, working
from keras_resnet.data.copies import TrainingImages
from keras_resnet.data.dataset import Split
from keras_resnet.data.sources import DataLike
from keras_resnet.errors import Diverged, UserError
from keras_resnet.files import replacing, write_text
from keras_resnet.inference.familiarity import REFERENCE_IMAGES, Familiarity
from keras_resnet.inference.predictor import pooled_features
from keras_resnet.models.backbone import total
from keras_resnet.models.introspection import set_record
from keras_resnet.runs import MODEL_FILE, RUN_FILE, Run
from keras_resnet.runtime.devices import find_devices
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.tasks import Classify, task_of
from keras_resnet.training import checkpoint
from keras_resnet.training.dataset import open_training_data, prepare_data
from keras_resnet.training.plan import Job, make_job, starting_weights, with_weights_on_disk
from keras_resnet.training.report import SCORED_PARTS, Scored, TrainedRun, metrics_of, write_report
from keras_resnet.training.review import has_memorised, with_pictures
from keras_resnet.training.trainer import Trainer

# Compared with an earlier run's even where neither command gave them. Other defaults may change between releases.
ALWAYS_COMPARED = (*NetworkOptions.model_fields, "weights", "recipe", "epochs", "seed", "size")
SHOWN_SUSPECTS = 40
_SCHEDULED = "the recipe's schedule sets the learning rate. Give learning_rate, or use kr.dataset with your own fit"
REFUSED_CALLBACKS = {
    keras.callbacks.LearningRateScheduler: _SCHEDULED,
    keras.callbacks.ReduceLROnPlateau: _SCHEDULED,
    keras.callbacks.BackupAndRestore: "a run resumes by itself when the same call is repeated",
    keras.callbacks.SwapEMAWeights: "weight_averaging does that",
}


@own_random_state()
def train(
    data: DataLike,
    out: str | os.PathLike[str],
    *,
    config: str | Path | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    **settings: Any,
) -> Run:
    """Train on DATA and keep the result in the folder `out`. The same call again resumes.

    `settings` are the flags of `keras-resnet train`, with underscores, and override the `config` file.
    Keras `callbacks` follow the epochs of gradient descent, and can stop them.
    """
    callbacks = _checked(callbacks)
    chosen = TrainSettings.gather(config, with_weights_on_disk(settings, out))
    folder, devices = Path(out).expanduser(), find_devices()
    earlier = Run.begun(folder)
    dataset = open_training_data(data, chosen, earlier)
    weights = starting_weights(chosen, dataset, earlier)
    with _cache_for(folder, devices.host) as cache:
        job = make_job(weights, prepare_data(dataset, weights, chosen, cache, earlier), chosen)
        run_job(job, folder, earlier=earlier, callbacks=callbacks)
    devices.wait_for_all_hosts("finished")
    return TrainedRun.open(folder)


def run_job(job: Job, folder: Path, *, earlier: Run | None = None, callbacks: Sequence[Any] = ()) -> Run:
    """Train to the end, score the test split once, and write the model and its report. The caller holds the lock."""
    job, record = _start(job, folder, earlier)
    first_host = find_devices().host == 0
    if record.status == "finished":
        note(f"{folder} is already finished.")
    elif not first_host:
        Trainer(job, folder, record.runtime, callbacks).train()
    else:
        trainer = Trainer(job, folder, record.runtime, callbacks)
        record, scored = _train_and_score(trainer, record, SCORED_PARTS)
        _save_model(trainer, record)
        _save_familiarity(trainer)
        write_report(trainer.log, record, task_of(record.model), trainer.predictor, scored, suspects=_suspects(trainer))
        record.write(folder / RUN_FILE)
    if first_host:
        checkpoint.remove_all(folder, job.plan.recipe)
    return TrainedRun(folder, record)


def run_trial(job: Job, folder: Path, fraction: float = 1) -> tuple[dict[str, Any], np.ndarray, Split]:
    """Train a fraction of the schedule, without test data. Give the metrics, and validation's answers and images."""
    job, record = _start(job, folder)
    trainer, stop = Trainer(job, folder, record.runtime), max(1, round(fraction * job.plan.recipe.steps))
    record, scored = _train_and_score(trainer, record, ("val",), stop)
    if fraction == 1:
        _save_model(trainer, record)
        record.write(folder / RUN_FILE)
    return record.metrics | {"steps": stop}, *scored["val"]


def _checked(callbacks: Any) -> tuple[keras.callbacks.Callback, ...]:
    listed = tuple(callbacks) if isinstance(callbacks, list | tuple) else () if callbacks is None else (callbacks,)
    for callback in listed:
        if not isinstance(callback, keras.callbacks.Callback):
            raise UserError(f"callbacks must be instances of keras.callbacks.Callback, not {callback!r}.")
        for kind, reason in REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise UserError(f"train can't take {kind.__name__}: {reason}.")
    return listed


@contextmanager
def _cache_for(folder: Path, host: int) -> Iterator[Path]:
    """Other hosts train beside the first, which alone locks the folder and writes to it."""
    if host == 0:
        with runs.claimed(folder, RUN_FILE), runs.scratch(folder) as cache:
            yield cache
    else:
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary)


def _start(job: Job, folder: Path, earlier: Run | None = None) -> tuple[Job, RunRecord]:
    """The job to train, under the plan that the folder holds if any. The record says "finished" if it is done."""
    devices, runtime = find_devices(), choose_runtime(job.settings.precision, job.settings.xla)
    given, data = tuple(job.settings.given(TrainSettings)), job.data.record()
    if (folder / RUN_FILE).exists():
        recorded = earlier.record if earlier else RunRecord.read(folder / RUN_FILE)
        # Name the settings that the user changed. Failing those, what follows from them, and the data.
        changes = partial(differences, recorded.settings.as_settings(), job.plan.as_settings())
        runs.refuse(folder, changes(only=recorded.given_settings + given))
        runs.refuse(folder, changes(only=ALWAYS_COMPARED) + differences(recorded.data.identity(), data.identity()))
        job = replace(job, plan=recorded.settings)
        if recorded.status == "finished" and _has_model(folder):
            return job, recorded
    count, batch = devices.count, job.plan.recipe.batch_size
    if batch % count:
        if job.settings.batch_size or devices.hosts > 1:
            raise UserError(f"A batch of {batch} can't be shared by {count} devices. Set --batch-size.")
        note(f"The run began with a batch of {batch}, which {count} devices can't share, so it goes on with one.")
        count = 1
    runtime = runtime.replace(devices=count, hosts=devices.hosts)
    record = RunRecord(given_settings=given, settings=job.plan, data=data, runtime=runtime, versions=library_versions())
    if devices.host == 0:
        record.write(folder / RUN_FILE)
        _write_images(folder / runs.TRAINING_IMAGES_FILE, job.data.splits["train"], job.data.inherited)
        write_text(folder / runs.MANIFEST_FILE, json.dumps(job.data.files))
        names = {part: split.names.tolist() for part, split in job.data.splits.items() if part != "test"}
        write_text(folder / runs.SPLIT_FILE, json.dumps(names, ensure_ascii=False))
        _announce(record)
    return job, record


def _has_model(folder: Path) -> bool:
    if not (folder / MODEL_FILE).exists():
        note(f"{folder / MODEL_FILE} is missing, so the run is trained again.")
        return False
    if not zipfile.is_zipfile(folder / MODEL_FILE):
        raise UserError(f"{folder / MODEL_FILE} is damaged. Delete it, and the same command trains it again.")
    return True


def _write_images(path: Path, images: Split, inherited: TrainingImages) -> None:
    with replacing(path) as scratch:
        (TrainingImages(images.signatures, frozenset(images.groups)) | inherited).write(scratch)


def _announce(record: RunRecord) -> None:
    plan, recipe = record.settings, record.settings.recipe
    counts = ", ".join(f"{count} {part}" for part, count in record.data.counts.items())
    note(f"Data: {counts}; {plan.preprocessing.describe()}")
    note(
        f"Training {plan.architecture.name}, shortcut {plan.architecture.shortcut}, from {plan.weights or 'scratch'}: "
        + ("the head alone" if not recipe.steps else f"recipe {recipe.name}")
        + ("" if recipe.fits_head else f", {recipe.describe()}")
    )
    defaulted = not {"weights", "depth", "stages"} & set(record.given_settings)
    if plan.weights and defaulted and plan.architecture.depth == PHOTO_NETWORK["depth"]:
        note(
            "The default network is the accurate choice. --depth 18 has 42% of its multiply-adds, "
            "so it trains and answers about twice as fast, and is usually a few points less accurate."
        )
    note(f"Running {record.runtime.describe()}")


def _train_and_score(
    trainer: Trainer, record: RunRecord, parts: Sequence[str], stop: int | None = None
) -> tuple[RunRecord, Scored]:
    """The finished record, with what validation calibrates and the scores of these splits."""
    try:
        seconds = trainer.train(stop)
        scored = {part: trainer.scored(part) for part in parts if part in trainer.splits}
        if not all(answers.dtype == object or np.isfinite(answers).all() for answers, _ in scored.values()):
            raise Diverged(checkpoint.DIVERGED.format(step=trainer.recipe.steps))
    except Diverged as error:
        record.replace(status="failed", failure=str(error)).write(trainer.folder / RUN_FILE)
        raise
    learnt: dict[str, Any] = {"trained_on": _trained_on(trainer.job, trainer.out_of_fold)}
    if "val" in scored:
        answers, images = scored["val"]
        learnt |= trainer.task.calibrated(answers, trainer.task.targets(images.labels))
    record, cost = record.replace(learnt=learnt), total(trainer.model)
    metrics = metrics_of(task_of(record.model), scored, trainer.job.metric, calibrated_on_val=True)
    metrics |= {"out_of_fold": True} if trainer.out_of_fold else {}
    metrics |= {"parameters": cost.parameters, "multiply_adds": cost.multiply_adds, "train_seconds": round(seconds, 2)}
    return record.replace(status="finished", metrics=metrics), scored


def _trained_on(job: Job, head_saw_val: bool) -> tuple[Sketch, ...]:
    """What the model, and so its export, records of the images that it and its ancestors were fitted on."""
    splits, parent = job.data.splits, job.weights.record
    train, val = splits["train"].digests, splits["val"].digests if "val" in splits else ()
    own = [Sketch.of_images(train, val)]
    if head_saw_val:
        own.append(Sketch.of_images([*train, *val], head_only=True))
    return joined(parent.trained_on if job.plan.carries_head or job.continues_head else parent.body_trained_on, own)


@working("Saving the model")
def _save_model(trainer: Trainer, record: RunRecord) -> None:
    if trainer.out_of_fold:
        _write_images(trainer.folder / runs.HEAD_IMAGES_FILE, trainer.splits["val"], TrainingImages())
    set_record(trainer.model, record.model)
    with replacing(trainer.folder / MODEL_FILE) as scratch:
        trainer.model.save(scratch)


def _save_familiarity(trainer: Trainer) -> None:
    """Keep a summary of the images' features, against which `predict` holds new ones."""
    if not isinstance(trainer.task, Classify):
        return
    if trainer.head_only and (probe := trainer.probe):
        rows = np.random.default_rng(0).permutation(len(probe.images))[:REFERENCE_IMAGES]
        familiarity = Familiarity.fit(probe.features[rows], probe.groups[rows], np.ones(len(rows), bool))
    else:
        features_of = partial(pooled_features, trainer.model, trainer.job.plan.model, bfloat16=trainer.bfloat16)
        familiarity = Familiarity.of_splits(trainer.splits, features_of)
    if familiarity:
        familiarity.write(trainer.folder)


def _suspects(trainer: Trainer) -> list[Any] | None:
    """The images that are probably mislabelled. None where no features that never saw the labels are at hand."""
    if not (probe := trainer.probe) or has_memorised(trainer.job.plan.weights, probe.images):
        return None
    suspects = probe.task.suspects(trainer.held_out, probe.targets)[:SHOWN_SUSPECTS]
    return with_pictures(suspects, probe.images, trainer.job.plan.preprocessing)
