"""The finetune recipe: the head, then the last stage, then every layer, each only while validation gains."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet.console import note, progress
from keras_resnet.data.dataset import Split
from keras_resnet.data.parallel import each_image, in_batches
from keras_resnet.data.store import MAX_CACHE_BYTES, ArrayStore, cache_budget
from keras_resnet.inference.classifier import run_batch
from keras_resnet.inference.scores import losses
from keras_resnet.models.network import freeze_norms, leaf_layers
from keras_resnet.training.batches import AugmentedBatches, Batches, class_weights
from keras_resnet.training.loop import fit
from keras_resnet.training.probe import fit_head
from keras_resnet.training.session import Session, figures

# Early layers hold the most general features, so they move more slowly.
ALL_LAYERS_RATE = 0.3
SOFT_HEAD = 1000
SHARPNESSES = (0.5, 0.7, 1.0, 1.2, 1.4, 1.7, 2.0)
# A rung is kept if validation loss falls by this many nats, and followed by another at this many standard errors.
LEAST_GAIN, CLEAR_GAIN = 0.002, 3


@dataclass(frozen=True)
class Encoded:
    """A split after one pass: pooled features, and the last stage's inputs unless they are too large to keep."""

    features: np.ndarray
    maps: Split | None


@dataclass(frozen=True)
class FeatureMaps:
    """The frozen stages' output for each image: from the cache as far as the disk had room, computed beyond that."""

    session: Session
    trunk: keras.Model
    split: Split
    cache: ArrayStore

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> np.ndarray:
        if index < len(self.cache):
            return self.cache[index]
        with self.session.devices.alone():
            view = self.session.classifier.view(self.split.image(index))
            return run_batch(self.trunk, view[None], 1)[0].astype(np.float16)


def finetune(session: Session, cache: Path) -> float:
    """Train `session.model` in place, and return the seconds that it took."""
    job, model, started = session.job, session.model, time.monotonic()
    splits, classes, recipe = job.data.splits, len(job.data.class_names), job.plan.recipe
    last = len(job.plan.architecture.stages)
    trunk = f"stage{last - 1}" if last > 1 else "normalise"
    encoder = keras.Model(model.input, [model.get_layer(name).output for name in (trunk, "features")])
    encoded = {
        part: _encode(session, encoder, splits[part], cache / part) for part in ("train", "val") if part in splits
    }

    head = model.get_layer("logits")
    probe = partial(
        fit_head, encoded["train"].features, splits["train"].labels, classes, balanced=recipe.balance_classes
    )
    head.set_weights(probe())
    guesses = {part: keras.ops.convert_to_numpy(keras.ops.softmax(head(e.features))) for part, e in encoded.items()}
    row: dict[str, Any] = {"step": 0, "phase": "head", "kept": True} | figures(guesses["train"], splits["train"].labels)
    session.log.add(row | (figures(guesses["val"], splits["val"].labels, "val_") if "val" in splits else {}), "Head")
    if "val" not in splits:
        note("With no validation split, nothing shows whether deeper training pays: only the head is fitted.")
        return time.monotonic() - started

    ladder = _Ladder(session, guesses["val"])
    # A head that already fits the training images would leave the layers below it no gradient.
    head.set_weights(probe(strength=SOFT_HEAD / len(splits["train"])))
    share = (session.devices.host, session.devices.hosts)
    train_maps, val_maps = encoded["train"].maps, encoded["val"].maps
    on_pixels = partial(session.classifier.predict, splits["val"])
    if train_maps and val_maps and not recipe.alters_pixels:
        tail = keras.Model(model.get_layer(trunk).output, model.output)
        batches = Batches(train_maps, classes, job.plan, *share)
        paid = ladder.climb("last stage", batches, partial(_unfreeze, last, trunk), partial(_run_tail, tail, val_maps))
    else:
        batches = AugmentedBatches(splits["train"], classes, job.plan, *share)
        paid = ladder.climb("last stage", batches, partial(_unfreeze, last, None), on_pixels)
    if paid:
        gentler = job.plan.but(recipe=recipe.but(learning_rate=recipe.learning_rate * ALL_LAYERS_RATE))
        batches = AugmentedBatches(splits["train"], classes, gentler, *share)
        ladder.climb("all layers", batches, partial(_unfreeze, 0, None), on_pixels)
    ladder.restore_best()
    _unfreeze(0, None, model)
    return time.monotonic() - started


class _Ladder:
    """Keeps the weights that do best on validation."""

    def __init__(self, session: Session, probabilities: np.ndarray) -> None:
        self.session, self.labels = session, session.job.data.splits["val"].labels
        balanced = session.job.plan.recipe.balance_classes
        self.balance = class_weights(self.labels, probabilities.shape[1])[self.labels] if balanced else 1
        self.best_weights, self.best_losses = session.model.get_weights(), self._judge(probabilities)[0]
        self.sharpness = 1.0

    def _judge(self, probabilities: np.ndarray) -> tuple[np.ndarray, float]:
        """Each image's loss at the best sharpness, so that label smoothing's caution doesn't count against a rung."""
        powers = {power: probabilities.astype(float) ** power for power in SHARPNESSES}
        found = {power: self.balance * losses(p / p.sum(1, keepdims=True), self.labels) for power, p in powers.items()}
        best = min(found, key=lambda power: found[power].mean())
        return found[best], best

    def climb(
        self, phase: str, batches: Batches, entry: Callable[[keras.Model], Any], predict: Callable[[], Any]
    ) -> bool:
        """Train one rung. Say whether it gained so clearly that the next is worth its time."""
        rows = self.session.log.rows
        first_row = len(rows)
        note(f"Next rung: {phase}")
        fit(self.session, batches, name=phase, entry=entry, validate=lambda: figures(predict(), self.labels, "val_"))
        after, sharpness = self._judge(predict())
        gains = self.best_losses - after
        kept = bool(gains.mean() > LEAST_GAIN)
        for row in rows[first_row:]:
            row |= {"phase": phase, "kept": kept}
        note(f"Calibrated val_loss {self.best_losses.mean():.3f} to {after.mean():.3f}: {'kept' if kept else 'undone'}")
        if kept:
            self.best_weights, self.best_losses, self.sharpness = self.session.model.get_weights(), after, sharpness
        return kept and bool(gains.mean() > CLEAR_GAIN * gains.std() / math.sqrt(len(gains)))

    def restore_best(self) -> None:
        self.session.model.set_weights(self.best_weights)
        head = self.session.model.get_layer("logits")
        head.set_weights([weight * self.sharpness for weight in head.get_weights()])


def _unfreeze(first_stage: int, entry: str | None, model: keras.Model) -> Any:
    for layer in leaf_layers(model):
        prefix = layer.name.split("_")[0]
        stage = int(prefix[5:]) if prefix.startswith("stage") else 0 if prefix == "stem" else math.inf
        layer.trainable = stage >= first_stage
    freeze_norms(model)
    return model.get_layer(entry).output if entry else model.input


def _encode(session: Session, encoder: keras.Model, split: Split, cache: Path) -> Encoded:
    classifier = session.classifier
    # A fixed limit chooses the way of training. Free disk space changes only its speed.
    kept = 2 * len(split) * math.prod(encoder.outputs[0].shape[1:]) <= MAX_CACHE_BYTES
    budget = cache_budget(cache.parent) if kept else 0
    store, features = ArrayStore(cache.with_suffix(".maps"), np.float16), []
    views = each_image(lambda index: classifier.view(split.image(index)), range(len(split)))
    with progress("Computing features", len(split)) as bar:
        for batch in in_batches(views, classifier.batch_size):
            maps, pooled = run_batch(encoder, np.stack(batch), classifier.batch_size)  # type: ignore[arg-type]
            features.append(pooled)
            for each in maps:
                if store.size < budget:
                    store.append(each)
            bar.update(len(batch))
    stored = FeatureMaps(session, keras.Model(encoder.input, encoder.outputs[0]), split, store)
    return Encoded(np.concatenate(features), replace(split, store=stored, rows=np.arange(len(split))) if kept else None)


def _run_tail(tail: keras.Model, maps: Split) -> np.ndarray:
    batches = in_batches(map(maps.image, range(len(maps))), 32)
    return np.concatenate([run_batch(tail, np.stack(batch), 32) for batch in batches])
