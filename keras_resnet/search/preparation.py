"""Decode a search's data once for each size and preprocessing, and compute features once for each network."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_resnet.config.recipe import FINE_TUNING
from keras_resnet.config.search import SearchSettings
from keras_resnet.data.dataset import Dataset
from keras_resnet.errors import UserError
from keras_resnet.files import remove_own, replacing
from keras_resnet.runs import RUN_FILE, Run, is_run
from keras_resnet.search.space import Point, Space
from keras_resnet.search.store import SearchStore, TrialSpec
from keras_resnet.training import checkpoint
from keras_resnet.training.job import recipe_name
from keras_resnet.training.preparation import prepare_data


def with_prepared_data(space: Space, settings: SearchSettings, store: SearchStore, cache: Path) -> Space:
    decoded: dict[Any, Dataset] = {}
    prepared = {}
    for view, weights in space.references.items():
        # A run's own training images are never validated on, so its weights can change the split.
        parent = weights.source if weights.source and is_run(weights.source) else None
        key = weights.record.preprocessing, recipe_name(settings, weights, space.data), parent
        if key not in decoded:
            # A search that resumes keeps the preprocessing that one of these same trials recorded.
            trials = [store.run_folder(TrialSpec(point.name)) for point in space.points if point.view == view]
            earlier = next(filter(Run.begun, trials), trials[0]) if len(space.references) > 1 else store.folder
            decoded[key] = prepare_data(space.data, weights, settings, earlier, cache / str(len(decoded)), ranks=True)
        prepared[view] = decoded[key]
    if len({data.record().fingerprint for data in decoded.values()}) > 1:
        raise UserError(
            "These weights can't share one validation split, as a run among them has trained on some of the images. "
            "Give DATA a val folder that none of them has seen, or search them one at a time."
        )
    return replace(space, data=next(iter(decoded.values())), prepared=prepared)


def reuse_features(space: Space, store: SearchStore, point: Point, folder: Path) -> None:
    """Copy the head's features from another trial of this network: seed and learning rate don't change them."""
    own = checkpoint.path_for(folder, FINE_TUNING[0])
    siblings = (store.run_folder(TrialSpec(other.name)) for other in space.points if other.network == point.network)
    found = (checkpoint.path_for(sibling, FINE_TUNING[0]) for sibling in siblings)
    if not own.exists() and (source := next(filter(Path.exists, found), None)):
        with replacing(own) as scratch:
            shutil.copyfile(source, scratch)


def drop_unused_features(folder: Path) -> None:
    """A trial that was killed before its run began must leave a folder that can be claimed."""
    if not (folder / RUN_FILE).exists():
        own = checkpoint.path_for(folder, FINE_TUNING[0])
        remove_own(own.parent, re.escape(own.name))
