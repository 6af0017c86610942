"""What a search does in child processes, so that no leak or crash outlasts it: measure, train, finish the winner."""

import pickle
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np

from keras_resnet.config.recipe import HEAD
from keras_resnet.config.search import Cost, Outcome, TrialResult
from keras_resnet.config.stored import RunRecord
from keras_resnet.console import note, tracked
from keras_resnet.data.loader import Loader
from keras_resnet.errors import Busy, Diverged, UserError, is_disk_full
from keras_resnet.files import locked, remove_own, replacing
from keras_resnet.models.backbone import total
from keras_resnet.runs import RUN_FILE, WINNER, claimed
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.runtime.processes import start_backend_quietly
from keras_resnet.search.ranking import resample
from keras_resnet.search.results import SearchStore, TrialSpec
from keras_resnet.search.space import Point, Space
from keras_resnet.serving.latency import median_ms, serving_latency_ms
from keras_resnet.tasks import Classify
from keras_resnet.training import checkpoint
from keras_resnet.training.plan import Job
from keras_resnet.training.steps import training_model
from keras_resnet.training.train import run_job, run_trial

# For the fork server. Even on JAX, Keras imports TensorFlow to save a model, if it is installed.
PRELOADED = ("sklearn.metrics", "tensorflow")
# Exit statuses that don't count as a failure of the trial.
DISK_FULL, STOPPED = 74, 75


def main(pickled: str, function: str, *arguments: str) -> int:
    """Call one of this module's functions on the search's space and store."""
    try:
        start_backend_quietly()
        # Safe to unpickle: the parent has just written it.
        globals()[function](*pickle.loads(Path(pickled).read_bytes()), *arguments)
    except (KeyboardInterrupt, Busy):
        return STOPPED
    except OSError as error:
        note(str(error))
        return DISK_FULL if is_disk_full(error) else 1
    return 0


@contextmanager
def _recording_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Busy) or is_disk_full(error):
            raise
        out_of_memory = isinstance(error, MemoryError) or "resourceexhausted" in repr(error).lower().replace("_", "")
        kind = "Out of memory" if out_of_memory else type(error).__name__
        failure = ("" if isinstance(error, UserError) else f"{kind}: ") + " ".join(str(error).split())[:400]
        Outcome(failure=failure, transient=not isinstance(error, Diverged)).write(path)


def measure(space: Space, store: SearchStore, time_steps: bool = False) -> None:
    for point in tracked("Measuring", space.points, len(space.points), "network"):
        if not store.cost_file(point).exists():
            with _recording_failure(store.cost_file(point)):
                job = space.job(point)
                model = job.build()
                counted = total(model)
                Cost(
                    parameters=counted.parameters,
                    multiply_adds=counted.multiply_adds,
                    latency_ms=round(serving_latency_ms(model), 3),
                    estimated_seconds=_estimated_seconds(job) if time_steps else None,
                ).write(store.cost_file(point))
            keras.backend.clear_session()


def _estimated_seconds(job: Job) -> float:
    recipe, runtime = job.plan.recipe, choose_runtime(job.settings.precision, job.settings.xla)
    loader = Loader(job.data.splits["train"], job.task.targets, job.plan)
    # The last phase is the slowest.
    model, loader = training_model(job.build(runtime.precision), recipe.phases[-1], loader, job.task, runtime)
    batch = loader.at(recipe.steps)
    # Phases that may be skipped don't count. A pass for features costs about a fifth of an epoch.
    certain = [phase for phase in recipe.phases if not phase.skippable]
    steps = sum(recipe.steps_per_epoch / 5 if phase.method == "probe" else recipe.steps for phase in certain)
    return round(steps * median_ms(lambda: model.train_on_batch(*batch)) / 1000, 1)


def train(space: Space, store: SearchStore, trial_id: str) -> None:
    spec = TrialSpec.parse(trial_id)
    point, folder = space.point(spec.point), store.run_folder(spec.run)
    if not (folder / RUN_FILE).exists():
        # A trial that was killed before its run began may have left these, and its folder must be empty.
        remove_own(_features(folder).parent, re.escape(_features(folder).name))
    # The trial of a search that was just killed may still be saving its last step.
    with _recording_failure(store.result_file(spec)), claimed(folder, RUN_FILE, 60):
        job = space.job(point, spec.repeat)
        reuse_features(space, store, point, folder)
        metrics, answers, images = run_trial(job, folder, fraction=spec.percent / 100)
        scores, targets = metrics["val"], job.task.targets(images.labels)
        task = job.task.for_validation(answers, targets, images.groups)
        # A search from before format version 4 goes on counting images, as its finished trials did.
        groups = images.groups if space.metric else np.full(len(images), "")
        TrialResult(
            val_score=scores[job.metric],
            val_interval=scores[f"{job.metric}_interval"],
            scores={key: scores[key] for key in scores if np.isscalar(scores[key]) or key.endswith("_interval")},
            val_loss=scores.get("loss"),
            out_of_fold=metrics.get("out_of_fold", False),
            steps=metrics["steps"],
            train_seconds=metrics["train_seconds"],
            hits="".join(map(str, task.hits(answers, targets).astype(int))) if isinstance(task, Classify) else "",
            resampled={
                count: resample(task, job.metric, answers[:count], targets[:count], groups[:count])
                for count in {len(images), len(job.data.splits["val"])}
            },
        ).write(store.result_file(spec))


def finish(space: Space, store: SearchStore, name: str) -> None:
    """Train the winner from its trial's checkpoint to the end. Only here is the test split scored."""
    point, trial, folder = space.point(name), store.run_folder(name), store.folder / WINNER
    job = space.job(point, epochs=store.settings.final_epochs or point.settings.epochs)
    # The winner of a search that was just killed may still be saving its last step.
    with locked(folder, wait_seconds=60):
        continues = job.plan == space.job(point).plan and (trial / checkpoint.CHECKPOINTS).exists()
        if continues and not (folder / RUN_FILE).exists():
            shutil.copytree(trial / checkpoint.CHECKPOINTS, folder / checkpoint.CHECKPOINTS, dirs_exist_ok=True)
            # The checkpoint belongs to the plan that the trial recorded.
            RunRecord.read(trial / RUN_FILE).replace(status="running").write(folder / RUN_FILE)
        reuse_features(space, store, point, folder)
        run_job(job, folder)


def try_to_finish(space: Space, store: SearchStore, name: str, failure_file: str) -> None:
    with _recording_failure(Path(failure_file)):
        finish(space, store, name)


def _features(folder: Path) -> Path:
    return checkpoint.path_for(folder, HEAD)


def reuse_features(space: Space, store: SearchStore, point: Point, folder: Path) -> None:
    """Copy the head's features from another trial of this network: seed and learning rate don't change them."""
    found = (_features(store.run_folder(other.name)) for other in space.points if other.network == point.network)
    if not _features(folder).exists() and (source := next(filter(Path.exists, found), None)):
        with replacing(_features(folder)) as copy:
            shutil.copyfile(source, copy)
