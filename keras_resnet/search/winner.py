"""Finish the best trial as an ordinary run."""

import shutil

from keras_resnet.config.stored import RunRecord
from keras_resnet.files import locked
from keras_resnet.runs import RUN_FILE, WINNER, scratch
from keras_resnet.search.preparation import reuse_features
from keras_resnet.search.space import Space
from keras_resnet.search.store import SearchStore, TrialSpec
from keras_resnet.training import checkpoint
from keras_resnet.training.train import run_job


def finish_winner(space: Space, store: SearchStore, name: str) -> None:
    """Train on from the trial's checkpoint to the end of the schedule. Only here is the test split scored."""
    point, folder = space.point(name), store.folder / WINNER
    job = space.job(point, epochs=store.read().settings["final_epochs"] or point.settings.epochs)
    trial = store.run_folder(TrialSpec(name))
    # The winner of a search that was just killed may still be saving its last step.
    with locked(folder, wait_seconds=60), scratch(folder) as cache:
        if (
            not (folder / RUN_FILE).exists()
            and job.plan == space.job(point).plan
            and (trial / checkpoint.CHECKPOINTS).exists()
        ):
            shutil.copytree(trial / checkpoint.CHECKPOINTS, folder / checkpoint.CHECKPOINTS, dirs_exist_ok=True)
            # The checkpoint belongs to the plan that the trial recorded.
            RunRecord.read(trial / RUN_FILE).replace(status="running").write(folder / RUN_FILE)
        reuse_features(space, store, point, folder)
        run_job(job, folder, cache)
