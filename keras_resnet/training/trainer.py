"""The one trainer. It runs a recipe's phases in order, and each phase's fields say what happens in it."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np

from keras_resnet.config.recipe import Phase
from keras_resnet.config.runtime import Runtime
from keras_resnet.console import note
from keras_resnet.data.labels import balancing_weights, class_counts
from keras_resnet.data.loader import Loader, StoredLoader
from keras_resnet.inference.classifier import KerasClassifier
from keras_resnet.models.backbone import Stages
from keras_resnet.models.heads import LOGITS, pooled_maps
from keras_resnet.runtime.devices import Devices, find_devices
from keras_resnet.training.features import FeatureCache
from keras_resnet.training.fitting import fit_phase
from keras_resnet.training.history import HistoryLog
from keras_resnet.training.job import Job
from keras_resnet.training.probe import fit_head

# The head's inverse penalty, times the number of images, before the layers below it are trained.
REGULARISED_HEAD_C = 1000
TEMPERATURES = tuple(1 / factor for factor in (0.5, 0.7, 1.0, 1.2, 1.4, 1.7, 2.0))
# A phase is kept if validation loss falls by this many nats. The gain is clear at this many standard errors.
LEAST_GAIN, CLEAR_GAIN = 0.002, 2


@dataclass
class Trainer:
    """`model` is the float32 network on one device. Each phase trains a copy in the run's precision, and updates it."""

    job: Job
    folder: Path
    cache: Path
    runtime: Runtime
    model: keras.Model = field(init=False)
    log: HistoryLog = field(init=False)

    def __post_init__(self) -> None:
        self.devices = find_devices() if self.runtime.devices > 1 else Devices()
        self.model = self.job.initial_model()
        self.model.jit_compile = self.runtime.xla
        self.log = HistoryLog(self.folder if self.devices.host == 0 else None)
        self.task, self.splits = self.job.task, self.job.data.splits
        self.classifier = KerasClassifier(self.model, self.job.record)
        self._features: FeatureCache | None = None
        # The weights that did best on validation so far, and each validation image's loss under them.
        self._best: tuple[list[np.ndarray], np.ndarray] | None = None

    def train(self, stop: int | None = None) -> float:
        """Run the recipe, or pause its one phase at step `stop`. Give the seconds that training has taken."""
        seconds, clear_gain = 0.0, True
        for phase in self.job.plan.recipe.phases:
            if phase.must_improve and "val" not in self.splits:
                note("With no validation split, nothing shows whether deeper training helps: only the head is fitted.")
                break
            if phase.needs_clear_gain and not clear_gain:
                break
            first_row = len(self.log.rows)
            seconds += self._fit_head(phase) if phase.method == "probe" else self._fit_layers(phase, stop)
            if phase.must_improve:
                clear_gain = self._keep_if_better(phase, first_row)
        if self._best:
            self.model.set_weights(self._best[0])
        Stages(self.model).train_from(0)
        return seconds

    def predict(self, part: str) -> np.ndarray:
        if self._features and part in self._features.maps:
            return self._features.predict(part)
        return self.classifier.predict(self.splits[part])

    def targets(self, part: str) -> np.ndarray:
        return self.task.targets(self.splits[part].labels)

    def validation_metrics(self, probabilities: np.ndarray | None = None) -> dict[str, float]:
        if "val" not in self.splits:
            return {}
        probabilities = self.predict("val") if probabilities is None else probabilities
        return {
            f"val_{name}": value for name, value in self.task.epoch_metrics(probabilities, self.targets("val")).items()
        }

    def _fit_head(self, phase: Phase) -> float:
        started, head = time.monotonic(), self.model.get_layer(LOGITS)
        parts = {part: split for part, split in self.splits.items() if part != "test"}
        self._features = features = FeatureCache(self.classifier, parts, self.cache, self.devices)
        widths = [x.shape[-1] for x in pooled_maps(self.model)]
        inputs = (self.task, features.pooled["train"], self.targets("train"), self._sample_weights("train"), widths)
        kernel, bias = fit_head(*inputs)
        head.set_weights([kernel, bias])
        probabilities = {part: self.task.activate(pooled @ kernel + bias) for part, pooled in features.pooled.items()}
        row = self.task.epoch_metrics(probabilities["train"], inputs[2]) | self.validation_metrics(
            probabilities.get("val")
        )
        self.log.add({"step": 0, "phase": phase.name, "kept": True, **row}, "Head")
        if "val" in self.splits:
            self._best = self.model.get_weights(), self._calibrated_losses(probabilities["val"])[0]
            # A head that already fits the training images would leave the layers below it no gradient.
            head.set_weights(fit_head(*inputs, c=REGULARISED_HEAD_C / len(self.splits["train"])))
        return time.monotonic() - started

    def _fit_layers(self, phase: Phase, stop: int | None) -> float:
        plan, share = self.job.plan, (self.devices.host, self.devices.hosts)
        plan = plan.replace(recipe=plan.recipe.replace(learning_rate=plan.recipe.learning_rate * phase.rate_factor))
        features = self._features
        # Frozen stages give the same maps every time, unless the pixels before them change.
        if features and phase.first_stage == -1 and len(features.maps) == 2 and not plan.recipe.alters_pixels:
            loader: Loader = StoredLoader(features.maps["train"], self.task.targets, plan, *share)
        else:
            self._features, loader = None, Loader(self.splits["train"], self.task.targets, plan, *share)
        if phase.must_improve:
            note(f"Fine-tuning: {phase.name}")
        return fit_phase(self, phase, loader, stop)

    def _keep_if_better(self, phase: Phase, first_row: int) -> bool:
        """Say whether the phase gained so clearly that another is worth its time."""
        assert self._best
        before, (after, temperature) = self._best[1], self._calibrated_losses(self.predict("val"))
        gains, change = before - after, f"validation loss ({before.mean():.3f} to {after.mean():.3f})"
        kept = bool(gains.mean() > LEAST_GAIN)
        self.log.mark(first_row, phase=phase.name, kept=kept)
        note(
            f"Fine-tuning improved {change}." if kept else f"Fine-tuning did not improve {change}, so it is discarded."
        )
        if kept:
            # The head's weights come last, and take the temperature in.
            *body, kernel, bias = self.model.get_weights()
            self._best = [*body, kernel / temperature, bias / temperature], after
        return kept and bool(gains.mean() > CLEAR_GAIN * gains.std() / math.sqrt(len(gains)))

    def _calibrated_losses(self, probabilities: np.ndarray) -> tuple[np.ndarray, float]:
        """Each validation image's loss at the best temperature, so that label smoothing isn't penalised."""
        logits, targets, weights = self.task.logits(probabilities), self.targets("val"), self._sample_weights("val")
        found = {t: weights * self.task.losses(self.task.activate(logits / t), targets) for t in TEMPERATURES}
        best = min(found, key=lambda temperature: found[temperature].mean())
        return found[best], best

    def _sample_weights(self, part: str) -> np.ndarray:
        labels = self.splits[part].labels
        if not self.job.plan.recipe.balance_classes:
            return np.ones(len(labels))
        return balancing_weights(self.targets(part), class_counts(labels, len(self.task.class_names)))
