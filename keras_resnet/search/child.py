"""A child process trains a trial or the winner, or measures the networks, so that no leak or crash outlasts it."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_resnet.config.search import Cost, Fallible, TrialResult
from keras_resnet.console import note, tracked
from keras_resnet.errors import Busy, Diverged, UserError, is_disk_full
from keras_resnet.runs import RUN_FILE, claimed, scratch
from keras_resnet.runtime.allocator import keep_freed_memory
from keras_resnet.runtime.forkserver import serve
from keras_resnet.runtime.private import backend_has_started
from keras_resnet.runtime.startup import load_backend_quietly, start_backend_quietly, without_native_logs

if TYPE_CHECKING:
    from keras_resnet.search.space import Space
    from keras_resnet.search.store import SearchStore, TrialSpec

# What a child can be asked to do. Any other request is a trial's id.
COSTS: str = "costs"
COSTS_AND_STEP_TIME: str = "costs-and-step-time"
WINNER_PREFIX: str = "winner:"
# Written beside the pickled space.
WINNER_FAILURE = "winner-failure.json"
# Exit statuses that don't count as a failure of the trial.
DISK_FULL, STOPPED = 74, 75
# Whatever is missing here, each child imports for itself.
PRELOADED = ("keras_resnet.search.winner", "keras_resnet.search.estimate", "sklearn.metrics")


def is_trial(work: str) -> bool:
    return work not in (COSTS, COSTS_AND_STEP_TIME) and not work.startswith(WINNER_PREFIX)


@contextmanager
def _recording_failure(kind: type[Fallible], path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Busy) or is_disk_full(error):
            raise
        out_of_memory = isinstance(error, MemoryError) or "resourceexhausted" in repr(error).lower().replace("_", "")
        label = (
            "" if isinstance(error, UserError) else "Out of memory: " if out_of_memory else f"{type(error).__name__}: "
        )
        kind(failure=label + " ".join(str(error).split())[:400], transient=not isinstance(error, Diverged)).write(path)


def _measure_costs(space: "Space", store: "SearchStore", *, timed: bool) -> None:
    import keras

    from keras_resnet.models.cost import total
    from keras_resnet.search.estimate import step_seconds
    from keras_resnet.serving.latency import serving_latency_ms

    for point in tracked("Measuring", space.points, len(space.points), "network"):
        if not store.cost_file(point).exists():
            with _recording_failure(Cost, store.cost_file(point)):
                job = space.job(point)
                model = job.build()
                counted = total(model)
                Cost(
                    parameters=counted.parameters,
                    multiply_adds=counted.multiply_adds,
                    latency_ms=round(serving_latency_ms(model), 3),
                    step_seconds=step_seconds(job) if timed else None,
                ).write(store.cost_file(point))
            keras.backend.clear_session()


def _train(space: "Space", store: "SearchStore", spec: "TrialSpec") -> None:
    from keras_resnet.search.comparison import resample
    from keras_resnet.search.preparation import drop_unused_features, reuse_features
    from keras_resnet.search.results import headline
    from keras_resnet.training.train import run_trial

    folder, fraction = store.run_folder(spec), spec.percent / 100
    drop_unused_features(folder)
    # The trial of a search that was just killed may still be saving its last step.
    with (
        _recording_failure(TrialResult, store.result_file(spec)),
        claimed(folder, RUN_FILE, 60),
        scratch(folder) as cache,
    ):
        job = space.job(space.point(spec.point), spec.repeat)
        reuse_features(space, store, space.point(spec.point), folder)
        metrics, predicted, images = run_trial(job, folder, cache, fraction)
        # A search from before format version 4 goes on counting images, as its finished trials did.
        targets, groups = job.task.targets(images.labels), images.groups if space.metric else np.full(len(images), "")
        task = job.task.for_validation(predicted, targets, images.groups)
        TrialResult(
            val_score=metrics["val"][job.metric],
            val_interval=metrics["val"][f"{job.metric}_interval"],
            scores=headline(task, metrics["val"]),
            val_loss=metrics["val"].get("loss"),
            out_of_fold=metrics.get("out_of_fold", False),
            steps=metrics["steps"],
            train_seconds=metrics["train_seconds"],
            resampled={
                count: resample(task, job.metric, predicted[:count], targets[:count], groups[:count])
                for count in {len(images), len(job.data.splits["val"])}
            },
        ).write(store.result_file(spec))


def preload() -> bool:
    """Import all that a child needs. False if that has started the backend, whose threads and GPUs no fork keeps."""
    keep_freed_memory()
    load_backend_quietly(start=False)
    for module in PRELOADED:
        import_module(module)
    # Even on JAX, Keras imports TensorFlow to save a model, if it is installed.
    with suppress(ImportError), without_native_logs():
        import_module("keras_resnet.inference.graph.frozen")
    return not backend_has_started()


def main(space_file: str, folder: str, work: str) -> int:
    try:
        start_backend_quietly()
        from keras_resnet.search.store import SearchStore, TrialSpec
        from keras_resnet.search.winner import finish_winner

        # Safe to unpickle: the parent has just written it.
        space, store = pickle.loads(Path(space_file).read_bytes()), SearchStore(Path(folder))
        if work in (COSTS, COSTS_AND_STEP_TIME):
            _measure_costs(space, store, timed=work == COSTS_AND_STEP_TIME)
        elif work.startswith(WINNER_PREFIX):
            with _recording_failure(Fallible, Path(space_file).with_name(WINNER_FAILURE)):
                finish_winner(space, store, work.removeprefix(WINNER_PREFIX))
        else:
            _train(space, store, TrialSpec.parse(work))
    except (KeyboardInterrupt, Busy):
        return STOPPED
    except OSError as error:
        note(str(error))
        return DISK_FULL if is_disk_full(error) else 1
    return 0


if __name__ == "__main__":
    try:
        serve(preload, main)
    except UserError:
        # The backend is missing, which the parent finds too, and reports.
        sys.exit(1)
