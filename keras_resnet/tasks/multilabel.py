"""Several labels an image, or none."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from keras_resnet.tasks.base import Mistake, Prediction, Scores, Sizes, Suspect, Table, Task, none_if_nan, percent

if TYPE_CHECKING:
    import keras

RESAMPLES = 200


class MultiLabel(Task):
    name, activation = "multilabel", "sigmoid"
    metric, metric_title, history_column = "map", "mAP", "map"
    served_outputs = frozenset({"probabilities", "labels", "scores", "count"})
    class_metric = "average_precision"
    template = "multilabel.html"

    def loss(self, label_smoothing: float = 0) -> "keras.losses.Loss":
        import keras

        # Smoothing moves each label towards one half. With many labels, that would swamp the few that apply.
        smoothing = label_smoothing / max(1, len(self.class_names) / 2)
        return keras.losses.BinaryCrossentropy(from_logits=True, label_smoothing=smoothing, dtype="float32")

    def compile_arguments(self) -> dict[str, Any]:
        return {"loss": "binary_crossentropy", "metrics": ["binary_accuracy"]}

    def accuracy_metric(self) -> "keras.metrics.Metric":
        import keras

        # Mixup leaves targets between 0 and 1.
        return keras.metrics.MeanMetricWrapper(
            lambda targets, logits: keras.ops.mean(keras.ops.equal(targets > 0.5, logits > 0), -1), name="accuracy"
        )

    def calibration(self, scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """Platt scaling. The labels share the slope, because a rare one has too few images for its own."""
        from scipy import optimize

        positives = targets.sum(0)
        soft = np.where(targets > 0, (positives + 1) / (positives + 2), 1 / (len(targets) - positives + 2))

        def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
            logits = values[0] * scores + values[1:]
            errors = special.expit(logits) - soft
            return (np.logaddexp(0, logits) - soft * logits).sum(), np.r_[(errors * scores).sum(), errors.sum(0)]

        start, bounds = np.r_[8, np.full(len(positives), -4)], [(0.1, 150), *[(None, None)] * len(positives)]
        best = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
        return float(best[0]), best[1:]

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(logits)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return special.logit(np.clip(probabilities, 1e-7, 1 - 1e-7, dtype=float))

    def choose_thresholds(self, probabilities: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
        return tuple(map(_best_threshold, probabilities.T, targets.T))

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        # In float32, as an export compares them.
        return probabilities.astype(np.float32) >= self.thresholds.astype(np.float32)

    def losses(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -np.log(np.maximum(np.where(targets > 0, probabilities, 1 - probabilities), 1e-7)).mean(1)

    def scorable(self, has_unknown: np.ndarray) -> np.ndarray:
        # An image's other labels can still be scored.
        return np.ones(len(has_unknown), bool)

    def limited_to(
        self, columns: list[int], probabilities: np.ndarray, targets: np.ndarray
    ) -> tuple[Task, np.ndarray, np.ndarray]:
        task = MultiLabel([self.class_names[n] for n in columns], self.thresholds[columns].tolist())
        return task, probabilities[:, columns], targets[:, columns]

    def epoch_metrics(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        return {
            "loss": float(self.losses(probabilities, targets).mean()),
            "accuracy": float(((probabilities > 0.5) == (targets > 0)).mean()),
            "map": _mean(_average_precisions(probabilities, targets, np.ones((1, len(targets))))[0]),
        }

    def score(self, probabilities: np.ndarray, targets: np.ndarray) -> Scores:
        """A label that no scored image has counts in micro F1, but in neither mean."""
        from sklearn.metrics import f1_score, precision_recall_fscore_support

        count, truth, predicted = len(targets), targets > 0, self.decisions(probabilities)
        # The first row counts each image once. The others are bootstrap samples, for the interval.
        resampled = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        precisions = _average_precisions(probabilities, targets, np.vstack([np.ones(count), resampled]))
        per_label = precision_recall_fscore_support(truth, predicted, average=None, zero_division=np.nan)
        keys = ("average_precision", "precision", "recall", "f1", "threshold")
        labels = [
            {"name": name, **dict(zip(keys, map(none_if_nan, values), strict=True)), "count": int(images)}
            for name, images, *values in zip(
                self.class_names, truth.sum(0), precisions[0], *per_label[:3], self.thresholds, strict=True
            )
        ]
        return {
            "map": _mean(precisions[0]),
            "map_interval": np.quantile([_mean(row) for row in precisions[1:]], (0.025, 0.975)).tolist(),
            "micro_f1": float(f1_score(truth, predicted, average="micro", zero_division=0)),
            "macro_f1": _mean(per_label[2][truth.any(0)]),
            "count": count,
            "loss": float(self.losses(probabilities, targets).mean()),
            "classes": labels,
        }

    def resampled_metric(self, probabilities: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.array([_mean(row) for row in _average_precisions(probabilities, targets, counts)])

    @classmethod
    def summary(cls, scores: Scores) -> list[str]:
        return [f"mAP: {cls.describe(scores)}", f"F1: {scores['micro_f1']:.2%} micro, {scores['macro_f1']:.2%} macro"]

    @classmethod
    def class_table(cls, scores: Scores) -> Table:
        keys = ("average_precision", "precision", "recall", "f1", "threshold")
        rows = [(row["name"], *(percent(row[key]) for key in keys), row["count"]) for row in scores["classes"]]
        return ("label", "average precision", "precision", "recall", "F1", "threshold", "images"), list(rows)

    def prediction(self, probabilities: np.ndarray, top: int) -> Prediction:
        """All the labels that apply, however many."""
        applies = self.decisions(probabilities)
        best = [index for index in np.argsort(-probabilities, kind="stable").tolist() if applies[index]]
        return {"labels": [self.class_names[index] for index in best], "scores": probabilities[best].tolist()}

    @classmethod
    def csv_rows(cls, prediction: Prediction) -> list[dict[str, Any]]:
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
        errors = np.where(self.decisions(probabilities) != (targets > 0), np.abs(probabilities - targets), -1)
        worst = [i for i in np.argsort(-errors.max(1), kind="stable")[:count].tolist() if errors[i].max() >= 0]
        return [
            Mistake(
                i, n, f"{self.class_names[n]} {'missed' if targets[i, n] else 'wrongly found'}", probabilities[i, n]
            )
            for i, n in zip(worst, errors[worst].argmax(1).tolist(), strict=True)
        ]

    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> list[Suspect]:
        """An image ranks by its most doubtful label. The thresholds belong to another head, so 50% decides."""
        names, margins = np.array(self.class_names, object), np.where(targets > 0, -logits, logits).max(1)
        return [
            Suspect(i, names[targets[i] > 0].tolist(), names[logits[i] > 0].tolist(), float(special.expit(margins[i])))
            for i in np.argsort(-margins, kind="stable").tolist()
            if margins[i] > 0
        ]

    def explained_class(self, probabilities: np.ndarray) -> np.ndarray:
        # The best of the labels that apply, or the nearest miss.
        return (probabilities + self.decisions(probabilities)).argmax(1)


def _best_threshold(scores: np.ndarray, targets: np.ndarray) -> float:
    """The one with the best F1, midway between the two scores that it separates."""
    from sklearn.metrics import precision_recall_curve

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
        seen, hits = (np.cumsum(each, 1)[:, ends] for each in (counts[:, order], counts[:, order] * truth[order]))
        area = (np.diff(hits, prepend=0) * hits / np.maximum(seen, 1)).sum(1)
        found.append(np.where(hits[:, -1] > 0, area / np.maximum(hits[:, -1], 1), np.nan))
    return np.transpose(found)


def _mean(values: np.ndarray) -> float:
    return float(np.nanmean(values)) if np.isfinite(values).any() else 0.0
