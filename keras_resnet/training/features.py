"""One pass of the images through a pretrained network, kept for the phases that leave its early stages frozen."""

import math
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import keras
import numpy as np

from keras_resnet.console import progress
from keras_resnet.data.dataset import Split
from keras_resnet.data.parallel import each_image, in_batches
from keras_resnet.data.store import MAX_CACHE_BYTES, ArrayStore, cache_budget
from keras_resnet.inference.classifier import KerasClassifier, run_batch
from keras_resnet.models.backbone import Stages
from keras_resnet.models.heads import FEATURES
from keras_resnet.runtime.devices import Devices

BATCH = 32


class FeatureCache:
    """By split: the `pooled` features, and the last stage's input `maps` unless those are too large to keep."""

    def __init__(self, classifier: KerasClassifier, splits: dict[str, Split], folder: Path, devices: Devices) -> None:
        model, self.classifier, self.devices = classifier.model, classifier, devices
        cut = Stages(model).last_stage_input
        self.trunk, self.tail = keras.Model(model.input, cut), keras.Model(cut, model.output)
        both = keras.Model(model.input, [cut, model.get_layer(FEATURES).output])
        self.lock = threading.Lock()
        self.pooled: dict[str, np.ndarray] = {}
        self.maps: dict[str, Split] = {}
        for part, split in splits.items():
            # A fixed limit chooses the way of training. Free disk space changes only its speed.
            kept = 2 * len(split) * math.prod(cut.shape[1:]) <= MAX_CACHE_BYTES
            store = ArrayStore(folder / f"{part}.maps", np.float16)
            self.pooled[part] = self._encode(both, split, store, cache_budget(folder) if kept else 0)
            if kept:
                self.maps[part] = replace(split, store=_Maps(self, split, store), rows=np.arange(len(split)))

    def predict(self, part: str) -> np.ndarray:
        maps = self.maps[part]
        batches = in_batches(map(maps.image, range(len(maps))), BATCH)
        return np.concatenate([run_batch(self.tail, np.stack(batch), BATCH) for batch in batches])

    def _encode(self, both: keras.Model, split: Split, store: ArrayStore, budget: int) -> np.ndarray:
        classifier, pooled = self.classifier, []
        views = each_image(lambda index: classifier.view(split.image(index)), range(len(split)))
        with progress("Computing features", len(split)) as bar:
            for batch in in_batches(views, classifier.batch_size):
                maps, features = run_batch(both, np.stack(batch), classifier.batch_size)  # type: ignore[arg-type]
                pooled.append(features)
                for each in maps:
                    if store.size < budget:
                        store.append(each)
                bar.update(len(batch))
        return np.concatenate(pooled)


@dataclass(frozen=True)
class _Maps:
    """From the disk as far as it had room, and computed again beyond that."""

    features: FeatureCache
    split: Split
    store: ArrayStore

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> np.ndarray:
        if index < len(self.store):
            return self.store[index]
        # Batches are made on several threads, and a Keras model predicts for one at a time.
        with self.features.lock, self.features.devices.alone():
            view = self.features.classifier.view(self.split.image(index))
            return run_batch(self.features.trunk, view[None], 1)[0].astype(np.float16)
