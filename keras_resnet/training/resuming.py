"""Begin a run in its folder, or take up the one that is there with the plan that it recorded."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

from keras_resnet.config.architecture import NetworkOptions
from keras_resnet.config.defaults import PHOTO_NETWORK, PHOTO_NETWORK_NOTE
from keras_resnet.config.record import differences
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.stored import RunRecord, library_versions
from keras_resnet.console import note
from keras_resnet.data.copies import TrainingImages
from keras_resnet.errors import UserError
from keras_resnet.files import replacing, write_text
from keras_resnet.runs import MANIFEST_FILE, MODEL_FILE, RUN_FILE, SPLIT_FILE, TRAINING_IMAGES_FILE, refuse
from keras_resnet.runtime.devices import find_devices
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.training.job import Job

# Compared even where neither command gave them. Other defaults may change between releases.
ALWAYS_COMPARED = (*NetworkOptions.model_fields, "weights", "recipe", "epochs", "seed", "size")


def start_run(job: Job, folder: Path) -> tuple[Job, RunRecord]:
    """The job to train, and its record. That says "finished" if nothing is left to do."""
    record = _record_of(job)
    if (folder / RUN_FILE).exists():
        earlier = RunRecord.read(folder / RUN_FILE)
        refuse(folder, _changes(earlier, record))
        job, record = replace(job, plan=earlier.settings), record.replace(settings=earlier.settings)
        if earlier.status == "finished" and _has_model(folder):
            return job, earlier
    devices, batch = find_devices(), job.plan.recipe.batch_size
    if batch % devices.count:
        if job.settings.batch_size or devices.hosts > 1:
            raise UserError(f"A batch of {batch} can't be shared by {devices.count} devices. Set --batch-size.")
        note(
            f"The run began with a batch of {batch}, which {devices.count} devices can't share, so it goes on with one."
        )
        record = record.replace(runtime=record.runtime.replace(devices=1))
    if devices.host == 0:
        _write(job, record, folder)
        _announce(record)
    return job, record


def _record_of(job: Job) -> RunRecord:
    devices, runtime = find_devices(), choose_runtime(job.settings.precision, job.settings.xla)
    return RunRecord(
        **dict(job.record.interface),
        given_settings=tuple(job.settings.given(TrainSettings)),
        settings=job.plan,
        data=job.data.record(),
        weights_licence=job.record.licence,
        runtime=runtime.replace(devices=devices.count, hosts=devices.hosts),
        versions=library_versions(),
    )


def _changes(earlier: RunRecord, now: RunRecord) -> list[str]:
    """The settings that the user changed. Failing those, what follows from them, and the data."""
    before, after = earlier.settings.as_settings(), now.settings.as_settings()

    def among(names: tuple[str, ...]) -> list[str]:
        return differences(*({n: values[n] for n in before if n in names} for values in (before, after)))  # type: ignore[arg-type]

    given = among(earlier.given_settings + now.given_settings)
    return given or among(ALWAYS_COMPARED) + differences(earlier.data.identity(), now.data.identity())


def _has_model(folder: Path) -> bool:
    if not (folder / MODEL_FILE).exists():
        note(f"{folder / MODEL_FILE} is missing, so the run is trained again.")
        return False
    if not zipfile.is_zipfile(folder / MODEL_FILE):
        raise UserError(f"{folder / MODEL_FILE} is damaged. Delete it, and the same command trains it again.")
    return True


def _write(job: Job, record: RunRecord, folder: Path) -> None:
    record.write(folder / RUN_FILE)
    train = job.data.splits["train"]
    with replacing(folder / TRAINING_IMAGES_FILE) as path:
        (TrainingImages(train.signatures, frozenset(train.groups)) | job.data.inherited).write(path)
    write_text(folder / MANIFEST_FILE, json.dumps(job.data.files))
    names = {part: split.names.tolist() for part, split in job.data.splits.items() if part != "test"}
    write_text(folder / SPLIT_FILE, json.dumps(names, ensure_ascii=False))


def _announce(record: RunRecord) -> None:
    plan, recipe = record.settings, record.settings.recipe
    counts = ", ".join(f"{count} {part}" for part, count in record.data.counts.items())
    note(f"Data: {counts}; {len(record.class_names)} classes; {plan.preprocessing.describe()}")
    note(
        f"Training {plan.architecture.name}, shortcut {plan.architecture.shortcut}, from {plan.weights or 'scratch'}: "
        f"recipe {recipe.name}" + ("" if recipe.phases[0].method == "probe" else f", {recipe.describe()}")
    )
    defaulted = not {"weights", "depth", "stages"} & set(record.given_settings)
    if plan.weights and defaulted and plan.architecture.depth == PHOTO_NETWORK["depth"]:
        note(PHOTO_NETWORK_NOTE)
    note(f"Running {record.runtime.describe()}")
