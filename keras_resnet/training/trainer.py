"""The one trainer. It runs a recipe's phases in order, and each phase's fields say what happens in it."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np

from keras_resnet.config.recipe import Phase
from keras_resnet.config.runtime import Runtime
from keras_resnet.console import note
from keras_resnet.data.dataset import Split
from keras_resnet.data.loader import Loader
from keras_resnet.inference.classifier import LoadedClassifier
from keras_resnet.inference.features import predict_quickly
from keras_resnet.models.backbone import Stages
from keras_resnet.models.heads import LOGITS
from keras_resnet.runtime.devices import Devices, find_devices
from keras_resnet.tasks import ImageLevel, require
from keras_resnet.training import checkpoint
from keras_resnet.training.fitting import fit_phase
from keras_resnet.training.history import HistoryLog
from keras_resnet.training.improvement import DECIDING_LOSS, calibrated_loss, has_improved, has_risen
from keras_resnet.training.job import Job
from keras_resnet.training.probe import Probe
from keras_resnet.training.suspects import held_out_logits

# Deeper training is worth its time where the head gets this many images wrong out of fold, or this share of them.
PROMISING_MISTAKES, PROMISING_ERROR = 100, 1 / 3
# Where related images make validation fewer groups than this, luck would decide, and its score be shown.
LEAST_GROUPS = 30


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
        self.classifier = LoadedClassifier(self.model, self.job.record, None, "float32")
        # Each split's scored images. `out_of_fold` has the probabilities for "val", where the head was fitted on it.
        self.scored = dict(self.splits)
        self.out_of_fold: np.ndarray | None = None
        # The head's images, and each one's logits from a fit without it, before any layer learnt its label.
        self.held_out: tuple[Split, np.ndarray] | None = None
        # Its features are the model's until other layers train.
        self.probe: Probe | None = None
        # The head's out-of-fold score, and the number of images behind it.
        self._head_score = 0.0, 0
        # The weights that did best on validation so far, and their deciding figures.
        self._best: tuple[list[np.ndarray], dict[str, float]] | None = None

    def train(self, stop: int | None = None) -> float:
        """Run the recipe, or pause its one phase at step `stop`. Give the seconds that training has taken."""
        seconds = 0.0
        for phase in self.job.plan.recipe.phases:
            if phase.must_improve and (reason := self._reason_to_skip(phase)):
                note(reason + (" No epoch ran, so the callbacks were not called." if self.job.callbacks else ""))
                break
            if phase.must_improve:
                self._announce_best()
            first_row = len(self.log.rows)
            seconds += self._fit_head(phase) if phase.method == "probe" else self._fit_layers(phase, stop)
            if phase.must_improve:
                self._keep_if_better(phase, first_row)
        if self._best:
            self.model.set_weights(self._best[0])
        Stages(self.model).train_from(0)
        return seconds

    def predict(self, part: str) -> np.ndarray:
        return self.classifier.predict(self.splits[part])

    def final_probabilities(self, part: str) -> np.ndarray:
        """For the `scored` images."""
        if part == "val" and self.out_of_fold is not None:
            return self.out_of_fold
        # Where only the head was fitted, scoring would otherwise take most of the run.
        if self.probe and self.runtime.precision == "mixed_bfloat16":
            return predict_quickly(self.classifier, self.splits[part])
        return self.predict(part)

    def targets(self, part: str) -> np.ndarray:
        return self.task.targets(self.splits[part].labels)

    def validation_metrics(
        self, probabilities: np.ndarray | None = None, images: Split | None = None
    ) -> dict[str, float]:
        if "val" not in self.splits:
            return {}
        probabilities = self.predict("val") if probabilities is None else probabilities
        metrics = self.task.epoch_metrics(probabilities, self.task.targets((images or self.splits["val"]).labels))
        # Once there is a model to beat, each epoch shows the figures that will decide.
        deciding = self._deciding(probabilities) if self._best else {}
        return {f"val_{name}": value for name, value in metrics.items()} | deciding

    def _fit_head(self, phase: Phase) -> float:
        started, job = time.monotonic(), self.job
        self.probe = probe = Probe.of(
            self.model,
            job.record,
            job.data,
            balanced=job.plan.recipe.balance_classes,
            bfloat16=self.runtime.precision == "mixed_bfloat16",
            kept=job.kept_head,
            saved=checkpoint.path_for(self.folder, phase) if self.devices.host == 0 else None,
        )
        task, fits_val = probe.task, job.data.may_fit_val and "val" in self.splits
        rows = probe.training | fits_val
        head, targets = probe.fit(rows), probe.targets[rows]
        self.model.get_layer(LOGITS).set_weights([head.kernel, head.bias])
        out_of_fold, fitted = task.activate(head.out_of_fold), task.activate(head.logits(probe.features))
        self.held_out = probe.images, held_out_logits(probe, head, rows)
        self._head_score = task.epoch_metrics(out_of_fold, targets)[task.metrics[task.metric].column], len(targets)
        validation = fitted[~probe.training]
        if fits_val:
            unseen = ~(probe.training & probe.inherited)
            self.scored["val"] = probe.images.take(unseen)
            self.out_of_fold = validation = out_of_fold[unseen]
        row = task.epoch_metrics(fitted[rows], targets) | self.validation_metrics(validation, self.scored.get("val"))
        self.log.add({"step": 0, "phase": phase.name, "kept": True, **row}, "Head")
        if "val" in self.splits:
            self._best = self.model.get_weights(), self._deciding(validation[: len(self.splits["val"])])
        return time.monotonic() - started

    def _reason_to_skip(self, phase: Phase) -> str | None:
        if "val" not in self.splits:
            return "With no validation split, nothing shows whether deeper training helps: only the head is fitted."
        score, count = self._head_score
        promising = (1 - score) * count >= min(PROMISING_MISTAKES, PROMISING_ERROR * count)
        if not phase.needs_promise or checkpoint.path_for(self.folder, phase).exists():
            return None
        if promising:
            groups = self.splits["val"].groups
            independent = len(set(groups) - {""}) + int((groups == "").sum())
            if independent >= LEAST_GROUPS or independent > len(groups) / 2:
                return None
            return (
                f"The validation images are only {independent} groups of related ones, too few to show whether "
                "fine-tuning helps, so the other layers stay as they are. --epochs 3 tries it anyway."
            )
        return (
            f"The head's {self.task.metrics[self.task.metric]} is {score:.1%} out of fold. With {count} images, "
            "fine-tuning is unlikely to beat that, so the other layers stay as they are. --epochs 3 tries it anyway."
        )

    def _fit_layers(self, phase: Phase, stop: int | None) -> float:
        plan, share = self.job.plan, (self.devices.host, self.devices.hosts)
        plan = plan.replace(recipe=plan.recipe.replace(learning_rate=plan.recipe.learning_rate * phase.rate_factor))
        if probe := self.probe:
            soft = probe.soft_head()
            self.model.get_layer(LOGITS).set_weights([soft.kernel, soft.bias])
            self.probe = None
            note(f"Fine-tuning: {plan.recipe.describe()}")
        return fit_phase(self, phase, Loader(self.splits["train"], self.task.targets, plan, *share), stop)

    def _announce_best(self) -> None:
        self._best = self._best or (self.model.get_weights(), self._deciding(self.predict("val")))
        self.log.mark(max(0, len(self.log.rows) - 1), **self._best[1])
        figures = ", ".join(f"{name} {value:.4f}" for name, value in self._best[1].items())
        note(f"To beat, on the {len(self.splits['val'])} validation images: {figures}")

    def _keep_if_better(self, phase: Phase, first_row: int) -> None:
        assert self._best
        probabilities, score = self.predict("val"), f"val_{self.job.metric}"
        before, after = self._best[1], self._deciding(probabilities)
        if phase.judged_by_metric and before[score] != after[score]:
            kept = has_risen(score, before[score], after[score])
        else:
            kept = has_improved(before[DECIDING_LOSS], after[DECIDING_LOSS])
        self.log.mark(first_row, phase=phase.name, kept=kept)
        if kept:
            # The head's weights come last, and take the temperature in.
            (*body, kernel, bias), temperature = self.model.get_weights(), self._calibrated_loss(probabilities)[1]
            self._best = [*body, kernel / temperature, bias / temperature], after
            self.scored, self.out_of_fold = dict(self.splits), None

    def _deciding(self, probabilities: np.ndarray) -> dict[str, float]:
        """The figures on the validation split by which a phase is kept, under their names in the log."""
        figures, metric = {DECIDING_LOSS: self._calibrated_loss(probabilities)[0]}, self.job.metric
        if any(phase.judged_by_metric for phase in self.job.plan.recipe.phases):
            figures[f"val_{metric}"] = self.task.measure(probabilities, self.targets("val"), metric)
        return figures

    def _calibrated_loss(self, probabilities: np.ndarray) -> tuple[float, float]:
        labels, balanced = self.splits["val"].labels, self.job.plan.recipe.balance_classes
        return calibrated_loss(require(self.task, ImageLevel, "Fine-tuning"), probabilities, labels, balanced)
