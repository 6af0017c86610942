"""Several labels an image, or none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from keras_resnet.data.targets import UNSURE
from keras_resnet.tasks.base import Prediction, ScoreTable, Sizes, Task
from keras_resnet.tasks.image_level import ImageLabels, Mistake, Suspect
from keras_resnet.tasks.metrics import (
    Bootstrap,
    Groups,
    Metric,
    Scores,
    by_key,
    class_means,
    group_numbers,
    none_if_nan,
    percent,
    span,
)

FOLDS = 5


class MultiLabel(ImageLabels):
    name, activation = "multilabel", "sigmoid"
    metrics = by_key(Metric("map", "mAP"), Metric("micro_f1", "micro F1"), Metric("macro_f1", "macro F1"))
    metric, class_metric = "map", "average_precision"
    served_outputs = frozenset({"probabilities", "labels", "scores", "count"})
    # A row of thresholds for each validation image, which were chosen without it.
    fold_thresholds: np.ndarray | None = None

    def compile_arguments(self) -> dict[str, Any]:
        return {"loss": "binary_crossentropy", "metrics": ["binary_accuracy"]}

    def training_loss(self, label_smoothing: float = 0) -> dict[str, Any]:
        import keras

        from keras_resnet.models.losses import MaskedBinaryCrossentropy

        class KnownAccuracy(keras.metrics.Mean):
            def update_state(self, targets: Any, logits: Any, sample_weight: Any = None) -> None:
                # Mixup leaves targets between 0 and 1.
                right, known = keras.ops.equal(targets > 0.5, logits > 0), keras.ops.not_equal(targets, UNSURE)
                super().update_state(*(keras.ops.ravel(keras.ops.cast(each, "float32")) for each in (right, known)))

        # Smoothing moves each label towards one half. With many labels, that would swamp the few that apply.
        smoothing = label_smoothing / max(1, len(self.class_names) / 2)
        loss = MaskedBinaryCrossentropy(from_logits=True, label_smoothing=smoothing)
        return {"loss": loss, "metrics": [KnownAccuracy("accuracy")]}

    def ridge_calibration(self, scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """Platt scaling. The labels share the slope, because a rare one has too few images for its own."""
        from scipy import optimize

        known, positives, negatives = targets != UNSURE, (targets > 0).sum(0), (targets == 0).sum(0)
        soft = np.where(targets > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        # A regression's scores shrink as labels grow many and rare, so the slope is sought in units of their spread.
        spread = float(np.clip(scores.std(0).mean(), 1e-6, 1))
        scores = scores / spread

        def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
            logits = values[0] * scores + values[1:]
            errors, losses = known * (special.expit(logits) - soft), known * (np.logaddexp(0, logits) - soft * logits)
            return losses.sum(), np.r_[(errors * scores).sum(), errors.sum(0)]

        start = np.r_[8 * spread, special.logit((positives + 1) / (known.sum(0) + 2))]
        bounds = [(0.1 * spread, 150), *[(None, None)] * len(positives)]
        best = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
        return float(best[0] / spread), best[1:]

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(logits)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return special.logit(np.clip(probabilities, 1e-7, 1 - 1e-7, dtype=float))

    def calibrated(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        return {"thresholds": tuple(map(_best_threshold, probabilities.T, targets.T))}

    def for_validation(self, probabilities: np.ndarray, targets: np.ndarray, groups: Groups) -> Task:
        task, folds = (
            MultiLabel(self.class_names, self.thresholds.tolist()),
            group_numbers(groups, len(targets)) % FOLDS,
        )
        chosen = [self.calibrated(probabilities[folds != n], targets[folds != n])["thresholds"] for n in range(FOLDS)]
        task.fold_thresholds = np.array(chosen)[folds]
        return task

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        thresholds = self.thresholds if self.fold_thresholds is None else self.fold_thresholds[: len(probabilities)]
        # In float32, as an export compares them.
        return probabilities.astype(np.float32) >= thresholds.astype(np.float32)

    def losses(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Their mean is that of the known labels."""
        known, likelihoods = targets != UNSURE, np.where(targets > 0, probabilities, 1 - probabilities)
        return -(known * np.log(np.maximum(likelihoods, 1e-7))).mean(1) / (known.mean() or 1)

    def limited_to(self, columns: list[int]) -> "MultiLabel":
        """What scores only these labels."""
        return MultiLabel([self.class_names[n] for n in columns], self.thresholds[columns].tolist())

    def epoch_metrics(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        return {
            "loss": float(self.losses(probabilities, targets).mean()),
            "accuracy": float(((probabilities > 0.5) == targets).sum() / max(1, (targets != UNSURE).sum())),
            "map": self.measure(probabilities, targets, "map"),
        }

    def score(self, probabilities: np.ndarray, targets: np.ndarray, groups: Groups = None) -> Scores:
        """A label that no scored image has counts in micro F1, but in neither mean."""
        numbers = group_numbers(groups, len(targets))
        bootstrap, scores = Bootstrap(numbers), Scores()
        precisions = _average_precisions(probabilities, targets, bootstrap.counts)
        for key in self.metrics:
            values = (
                class_means(precisions)
                if key == "map"
                else self.resampled(probabilities, targets, bootstrap.counts, key)
            )
            scores |= {key: float(values[0]), f"{key}_interval": bootstrap.interval(values)}
        true, answered, right = (each[0] for each in self._tallies(probabilities, targets, bootstrap.counts[:1]))
        columns = {
            "average_precision": precisions[0],
            "precision": _ratio(right, answered),
            "recall": _ratio(right, true),
            "f1": _ratio(2 * right, true + answered),
            "threshold": self.thresholds,
        }
        labels = []
        for n, name in enumerate(self.class_names):
            having = len(set(numbers[targets[:, n] > 0]))
            labels.append(
                {"name": name, **{key: none_if_nan(values[n]) for key, values in columns.items()}}
                | {"average_precision_interval": bootstrap.interval(precisions[:, n], having) if having else None}
                | {"count": int(true[n]), "unsure": int((targets[:, n] == UNSURE).sum())}
            )
        loss = float(self.losses(probabilities, targets).mean())
        return scores | {"count": len(targets), "groups": bootstrap.groups, "loss": loss, "classes": labels}

    def resampled(self, probabilities: np.ndarray, targets: np.ndarray, counts: np.ndarray, metric: str) -> np.ndarray:
        if metric == "map":
            return class_means(_average_precisions(probabilities, targets, counts))
        true, answered, right = self._tallies(probabilities, targets, counts)
        if metric == "micro_f1":
            return 2 * right.sum(1) / np.maximum((true + answered).sum(1), 1)
        return class_means(_ratio(2 * right, (true + answered) * (true > 0)))

    def _tallies(self, probabilities: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """Under each row of `counts`: how often each label applies, is predicted, and both."""
        true, answered = targets > 0, self.decisions(probabilities) & (targets != UNSURE)
        return [counts @ each.astype(float) for each in (true, answered, true & answered)]

    @classmethod
    def class_table(cls, scores: Scores) -> ScoreTable:
        rows, interval = scores["classes"], "average_precision_interval"
        columns = {
            "label": [row["name"] for row in rows],
            "average precision": [percent(row["average_precision"]) for row in rows],
            "95% interval": [span(row.get(interval)) for row in rows],
            **{
                title: [percent(row[title.lower()]) for row in rows]
                for title in ("precision", "recall", "F1", "threshold")
            },
            "images": [row["count"] for row in rows],
        }
        if any(row.get("unsure") for row in rows):
            columns["unsure"] = [row["unsure"] for row in rows]
        return list(columns), list(zip(*columns.values(), strict=True))

    def prediction(self, probabilities: np.ndarray, top: int) -> Prediction:
        """All the labels that apply, however many."""
        applies = self.decisions(probabilities)
        best = [index for index in np.argsort(-probabilities, kind="stable").tolist() if applies[index]]
        return {"labels": [self.class_names[index] for index in best], "scores": probabilities[best].tolist()}

    @classmethod
    def csv_rows(cls, prediction: Prediction, class_names: Sequence[str]) -> list[dict[str, Any]]:
        scores = ";".join(f"{score:.4f}" for score in prediction["scores"])
        return [{"label": ";".join(prediction["labels"]), "score": scores}]

    def serve(self, probabilities: Any, ok: Any, sizes: Sizes) -> dict[str, Any]:
        import tensorflow as tf

        applies = (probabilities >= self.thresholds.astype(np.float32)) & ok[:, None]
        scores, indices = tf.math.top_k(tf.where(applies, probabilities, -1.0), len(self.class_names))
        return {
            "probabilities": probabilities,
            "labels": tf.where(scores >= 0, tf.gather(list(self.class_names), indices), ""),
            "scores": tf.maximum(scores, 0),
            "count": tf.reduce_sum(tf.cast(applies, tf.int32), 1),
        }

    @classmethod
    def served_prediction(cls, row: Mapping[str, Any], top: int) -> Prediction:
        return {key: row[key][: row["count"]] for key in ("labels", "scores")}

    def mistakes(self, probabilities: np.ndarray, targets: np.ndarray, count: int) -> list[Mistake]:
        wrong = (self.decisions(probabilities) != (targets > 0)) & (targets != UNSURE)
        errors = np.where(wrong, np.abs(probabilities - targets), -1)
        worst = [i for i in np.argsort(-errors.max(1), kind="stable")[:count].tolist() if errors[i].max() >= 0]
        verdicts = ("wrongly found", "missed")
        return [
            Mistake(i, n, f"{self.class_names[n]} {verdicts[int(targets[i, n])]}, {probabilities[i, n]:.1%}")
            for i, n in zip(worst, errors[worst].argmax(1).tolist(), strict=True)
        ]

    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> list[Suspect]:
        """An image ranks by its most doubtful label. The thresholds belong to another head, so 50% decides."""
        logits = np.where(targets == UNSURE, -np.inf, logits)
        names, margins = np.array(self.class_names, object), np.where(targets > 0, -logits, logits).max(1)
        return [
            Suspect(i, names[targets[i] > 0].tolist(), names[logits[i] > 0].tolist(), float(special.expit(margins[i])))
            for i in np.argsort(-margins, kind="stable").tolist()
            if margins[i] > 0
        ]

    def explained_column(self, probabilities: np.ndarray) -> np.ndarray:
        # The best of the labels that apply, or the nearest miss.
        return (probabilities + self.decisions(probabilities)).argmax(1)


def _best_threshold(scores: np.ndarray, targets: np.ndarray) -> float:
    """The one with the best F1, midway between the two scores that it separates."""
    from sklearn.metrics import precision_recall_curve

    scores, targets = scores[targets != UNSURE], targets[targets != UNSURE]
    if not 0 < targets.sum() < len(targets):
        return 0.5
    precision, recall, cuts = precision_recall_curve(targets, scores)
    best = int(np.argmax((precision * recall / np.maximum(precision + recall, 1e-12))[:-1]))
    return float((cuts[best] + (cuts[best - 1] if best else 0)) / 2)


def _average_precisions(probabilities: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """scikit-learn's average precision for each label, under each row of image counts. Each label is sorted once."""
    found = []
    for scores, truth in zip(probabilities.T, targets.T, strict=True):
        order = np.argsort(-scores)
        # Images with one score are passed together.
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        seen, hits = (np.cumsum(counts[:, order] * each[order], 1)[:, ends] for each in (truth != UNSURE, truth > 0))
        area = (np.diff(hits, prepend=0) * hits / np.maximum(seen, 1)).sum(1)
        found.append(np.where(hits[:, -1] > 0, area / np.maximum(hits[:, -1], 1), np.nan))
    return np.transpose(found)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)
