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
from keras_resnet.data.store import ArrayStore, cache_budget
from keras_resnet.inference.classifier import run_batch
from keras_resnet.inference.scores import losses
from keras_resnet.models.network import freeze_norms, leaf_layers
from keras_resnet.training.batches import AugmentedBatches, Batches, class_weights
from keras_resnet.training.loop import fit
from keras_resnet.training.probe import fit_head
from keras_resnet.training.session import Session, figures

# Early layers hold the most general features, so they move more slowly.
ALL_LAYERS_RATE = 0.3


@dataclass(frozen=True)
class Encoded:
    """A split after one pass: pooled features, and the last stage's inputs where the cache has room."""

    features: np.ndarray
    maps: Split | None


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
    head.set_weights(
        fit_head(encoded["train"].features, splits["train"].labels, classes, balanced=recipe.balance_classes)
    )
    guesses = {part: keras.ops.convert_to_numpy(keras.ops.softmax(head(e.features))) for part, e in encoded.items()}
    row: dict[str, Any] = {"step": 0, "phase": "head", "kept": True} | figures(guesses["train"], splits["train"].labels)
    session.log.add(row | (figures(guesses["val"], splits["val"].labels, "val_") if "val" in splits else {}), "Head")
    if "val" not in splits:
        note("With no validation split, nothing shows whether deeper training pays: only the head is fitted.")
        return time.monotonic() - started

    ladder = _Ladder(session, guesses["val"])
    share = (session.devices.host, session.devices.hosts)
    train_maps, val_maps = encoded["train"].maps, encoded["val"].maps
    needs_pixels = recipe.mixup or recipe.cutmix or recipe.randaugment or recipe.small_steps
    on_pixels = partial(session.classifier.predict, splits["val"])
    if train_maps and val_maps and not needs_pixels:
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
    _unfreeze(0, None, model)
    return time.monotonic() - started


class _Ladder:
    def __init__(self, session: Session, probabilities: np.ndarray) -> None:
        self.session, self.best, self.labels = session, probabilities, session.job.data.splits["val"].labels
        balanced = session.job.plan.recipe.balance_classes
        self.weights = class_weights(self.labels, probabilities.shape[1])[self.labels] if balanced else 1

    def climb(
        self, phase: str, batches: Batches, entry: Callable[[keras.Model], Any], predict: Callable[[], Any]
    ) -> bool:
        """Train one rung, and keep it if it is better. Say whether it gained enough to try the next."""
        model, rows = self.session.model, self.session.log.rows
        before, first_row = model.get_weights(), len(rows)
        note(f"Training the {phase}." if phase == "last stage" else f"Training {phase}.")
        fit(self.session, batches, name=phase, entry=entry, validate=lambda: figures(predict(), self.labels, "val_"))
        after = predict()
        gains = self.weights * (losses(self.best, self.labels) - losses(after, self.labels))
        hits = self.weights * ((after.argmax(1) == self.labels) * 1.0 - (self.best.argmax(1) == self.labels))
        noise = gains.std() / math.sqrt(len(gains))
        # One figure must gain by more than its standard error, and the other must not contradict it.
        kept = bool((gains.mean() > noise and hits.mean() >= 0) or hits.mean() > 2 * hits.std() / math.sqrt(len(hits)))
        for row in rows[first_row:]:
            row |= {"phase": phase, "kept": kept}
        if kept:
            self.best = after
        else:
            note("That gained no more on validation than chance would, so the earlier weights are kept.")
            model.set_weights(before)
        return kept and bool(gains.mean() > 2 * noise)


def _unfreeze(first_stage: int, entry: str | None, model: keras.Model) -> Any:
    for layer in leaf_layers(model):
        prefix = layer.name.split("_")[0]
        stage = int(prefix[5:]) if prefix.startswith("stage") else 0 if prefix == "stem" else math.inf
        layer.trainable = stage >= first_stage
    freeze_norms(model)
    return model.get_layer(entry).output if entry else model.input


def _encode(session: Session, encoder: keras.Model, split: Split, cache: Path) -> Encoded:
    classifier = session.classifier
    fits = 2 * len(split) * math.prod(encoder.outputs[0].shape[1:]) <= cache_budget(cache.parent)
    store, features = ArrayStore(cache.with_suffix(".maps"), np.float16), []
    views = each_image(lambda index: classifier.view(split.image(index)), range(len(split)))
    with progress("Computing features", len(split)) as bar:
        for batch in in_batches(views, classifier.batch_size):
            maps, pooled = run_batch(encoder, np.stack(batch), classifier.batch_size)  # type: ignore[arg-type]
            features.append(pooled)
            for each in maps if fits else ():
                store.append(each)
            bar.update(len(batch))
    return Encoded(np.concatenate(features), replace(split, store=store, rows=np.arange(len(split))) if fits else None)


def _run_tail(tail: keras.Model, maps: Split) -> np.ndarray:
    batches = in_batches(map(maps.image, range(len(maps))), 32)
    return np.concatenate([run_batch(tail, np.stack(batch), 32) for batch in batches])
