"""One class an image."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from keras_resnet.data.targets import class_counts
from keras_resnet.errors import UserError
from keras_resnet.tasks.base import Prediction, ScoreTable, Sizes
from keras_resnet.tasks.image_level import ImageLabels, Mistake, Suspect
from keras_resnet.tasks.metrics import (
    Bootstrap,
    Groups,
    Metric,
    Scores,
    by_key,
    group_numbers,
    percent,
    proportion_interval,
    span,
)

if TYPE_CHECKING:
    from keras_resnet.data.dataset import Split

TOP = 5
# A report lists the commonest confusions where a matrix is hard to scan, and leaves out one that would not fit.
SCANNABLE_CLASSES, MAX_MATRIX_CLASSES, SHOWN_CONFUSIONS = 10, 40, 15
# Where one class has this many times the images of another, accuracy hides how the rare one fares.
IMBALANCE = 3


class Classify(ImageLabels):
    name, activation = "classify", "softmax"
    metrics = by_key(
        Metric("top1", "accuracy"), Metric("balanced_accuracy", "balanced accuracy"), Metric("macro_f1", "macro F1")
    )
    metric, class_metric = "top1", "recall"
    served_outputs = frozenset({"probabilities", "labels", "scores"})

    def targets(self, labels: np.ndarray) -> np.ndarray:
        targets = np.maximum(super().targets(labels), 0)
        if any(len(row) != 1 for row in labels):
            raise UserError("The model gives one class an image, but the data has several labels an image, or none.")
        return targets

    def training_loss(self, label_smoothing: float = 0) -> dict[str, Any]:
        import keras

        loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=label_smoothing, dtype="float32")
        return {"loss": loss, "metrics": [keras.metrics.CategoricalAccuracy("accuracy")]}

    def compile_arguments(self) -> dict[str, Any]:
        return {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}

    def ridge_calibration(self, scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        from scipy import optimize

        # As Platt's, the targets allow for one mistake more, so that a faultless set gives no infinite slope.
        doubt = 1 / (len(targets) + 2)
        soft = targets * (1 - doubt) + doubt / targets.shape[1]
        # A regression's scores shrink as classes grow many, so the steepest slope goes by their range.
        steepest = np.log(1000 / np.clip(np.ptp(scores, axis=1).mean(), 1e-6, 1))
        best = optimize.minimize_scalar(
            lambda log: -(soft * special.log_softmax(np.exp(log) * scores, 1)).sum(), bounds=(-2, steepest)
        )
        return float(np.exp(best.x)), np.zeros(targets.shape[1])

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(logits, 1)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(probabilities, 1e-38, dtype=float))

    def centred(self, values: np.ndarray) -> np.ndarray:
        return values - values.mean(-1, keepdims=True)

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        return np.arange(probabilities.shape[1]) == probabilities.argmax(1, keepdims=True)

    def losses(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -np.log(np.maximum((probabilities * targets).sum(1), 1e-12))

    def epoch_metrics(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        loss, accuracy = self.losses(probabilities, targets).mean(), self.hits(probabilities, targets).mean()
        return {"loss": float(loss), "accuracy": float(accuracy)}

    def score(self, probabilities: np.ndarray, targets: np.ndarray, groups: Groups = None) -> Scores:
        """A class that no scored image has is in neither mean."""
        labels, ranked = targets.argmax(1), np.argsort(-probabilities, axis=1, kind="stable")[:, :TOP]
        hits, numbers = ranked == labels[:, None], group_numbers(groups, len(labels))

        def proportion(key: str, right: np.ndarray, rows: Any = slice(None)) -> Scores:
            if not len(right := right[rows]):
                return {key: None, f"{key}_interval": None}
            return {key: float(right.mean()), f"{key}_interval": proportion_interval(right, numbers[rows])}

        classes = [
            {"name": self.class_names[n]}
            | proportion("precision", hits[:, 0], ranked[:, 0] == n)
            | proportion("recall", hits[:, 0], labels == n)
            | {"count": int((labels == n).sum())}
            for n in np.union1d(labels, ranked[:, 0])
        ]
        scores, bootstrap = proportion("top1", hits[:, 0]) | proportion("top5", hits.any(1)), Bootstrap(numbers)
        # A bootstrap sees no doubt in a rare class whose images are all right or all wrong. Wilson's intervals do,
        # and their margins add up in squares (Newcombe).
        margins = np.array([np.subtract(row["recall_interval"], row["recall"]) for row in classes if row["count"]])
        least = np.linalg.norm(margins, axis=0) / len(margins)
        for key in "balanced_accuracy", "macro_f1":
            values = self.resampled(probabilities, targets, bootstrap.counts, key)
            low, high = bootstrap.interval(values)
            if key == "balanced_accuracy":
                low, high = min(low, float(values[0] - least[0])), max(high, float(values[0] + least[1]))
            scores |= {key: float(values[0]), f"{key}_interval": [low, high]}
        commonest = max(classes, key=lambda row: row["count"])
        return scores | {
            "majority": commonest["count"] / len(labels),
            "majority_class": commonest["name"],
            "count": len(labels),
            "groups": bootstrap.groups,
            "loss": float(self.losses(probabilities, targets).mean()),
            "classes": classes,
        }

    def resampled(self, probabilities: np.ndarray, targets: np.ndarray, counts: np.ndarray, metric: str) -> np.ndarray:
        labels, predicted, classes = targets.argmax(1), probabilities.argmax(1), targets.shape[1]
        true, answered, right = (
            np.array([np.bincount(column, row * weight, classes) for row in counts])
            for column, weight in ((labels, 1), (predicted, 1), (labels, labels == predicted))
        )
        if metric == "top1":
            return right.sum(1) / np.maximum(true.sum(1), 1)
        by_class = right / np.maximum(true if metric == "balanced_accuracy" else (true + answered) / 2, 1)
        return by_class.sum(1) / np.maximum((true > 0).sum(1), 1)

    def credits(self, probabilities: np.ndarray, targets: np.ndarray, metric: str) -> np.ndarray | None:
        """What each image adds to the metric, if that is a sum over images. It allows an exact paired test."""
        counts = targets.sum(0, dtype=float)
        images = {"top1": len(targets), "balanced_accuracy": counts[targets.argmax(1)] * np.count_nonzero(counts)}
        return self.hits(probabilities, targets) / images[metric] if metric in images else None

    @classmethod
    def ranking_metric(cls, asked: str | None, labels: np.ndarray) -> str:
        counts = class_counts(labels, 0)
        if asked is None and counts.any() and counts.max() >= IMBALANCE * counts[counts > 0].min():
            return "balanced_accuracy"
        return super().ranking_metric(asked, labels)

    @classmethod
    def summary(cls, scores: Scores) -> list[str]:
        top = [f"Top-{n}: {Metric(f'top{n}', '').describe(scores)}" for n in (1, TOP)]
        return [*top, *super().summary(scores)[1:]]

    @classmethod
    def baseline(cls, scores: Scores, model: str = "the model") -> str | None:
        if "majority" not in scores:
            return None
        majority, own = scores["majority"], scores["top1"]
        verdict = "" if majority < own else f": {'more accurate than' if majority > own else 'as accurate as'} {model}"
        return f"Majority baseline: always answering {scores['majority_class']!r} is {majority:.2%} accurate{verdict}."

    @classmethod
    def class_table(cls, scores: Scores) -> ScoreTable:
        rows: list[Any] = [
            (
                row["name"],
                *map(percent, (row["precision"], row["recall"])),
                span(row.get("recall_interval")),
                row["count"],
            )
            for row in scores["classes"]
        ]
        return ("class", "precision", "recall", "recall's 95% interval", "images"), rows

    def prediction(self, probabilities: np.ndarray, top: int) -> Prediction:
        best = np.argsort(-probabilities, kind="stable")[:top].tolist()
        labels = [self.class_names[index] for index in best]
        return {"labels": labels, "indices": best, "scores": probabilities[best].tolist()}

    @classmethod
    def csv_rows(cls, prediction: Prediction, class_names: Sequence[str]) -> list[dict[str, Any]]:
        return [{"label": prediction["labels"][0], "index": prediction["indices"][0], "score": prediction["scores"][0]}]

    def serve(self, output: Any, ok: Any, sizes: Sizes) -> dict[str, Any]:
        import tensorflow as tf

        scores, indices = tf.math.top_k(output, min(TOP, len(self.class_names)))
        labels = tf.where(ok[:, None], tf.gather(list(self.class_names), indices), "")
        return {"probabilities": output, "labels": labels, "scores": scores}

    @classmethod
    def served_prediction(cls, row: Mapping[str, Any], top: int) -> Prediction:
        labels = row["labels"][:top]
        indices = np.argsort(np.negative(row["probabilities"]), kind="stable")[: len(labels)].tolist()
        return {"labels": labels, "indices": indices, "scores": row["scores"][:top]}

    def mistakes(self, probabilities: np.ndarray, targets: np.ndarray, count: int) -> list[Mistake]:
        names, labels, predicted = self.class_names, targets.argmax(1), probabilities.argmax(1)
        wrong = np.flatnonzero(labels != predicted)
        worst = wrong[np.argsort(-probabilities[wrong].max(1, initial=0), kind="stable")[:count]].tolist()
        return [
            Mistake(
                i, predicted[i], f"{names[labels[i]]} taken for {names[predicted[i]]}, {probabilities[i].max():.1%}"
            )
            for i in worst
        ]

    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> list[Suspect]:
        names, labels, predicted = self.class_names, targets.argmax(1), logits.argmax(1)
        margins, confidences = logits.max(1) - (logits * targets).sum(1), self.activate(logits).max(1)
        return [
            Suspect(i, names[labels[i]], names[predicted[i]], float(confidences[i]))
            for i in np.argsort(-margins, kind="stable").tolist()
            if labels[i] != predicted[i]
        ]

    def report_values(self, probabilities: np.ndarray, targets: np.ndarray, split: "Split") -> dict[str, Any]:
        pairs = list(zip(targets.argmax(1).tolist(), probabilities.argmax(1).tolist(), strict=True))
        classes, errors = len(self.class_names), Counter(pair for pair in pairs if pair[0] != pair[1])
        confused = errors.most_common(SHOWN_CONFUSIONS) if classes > SCANNABLE_CLASSES else []
        shown = range(classes if classes <= MAX_MATRIX_CLASSES else 0)
        return {
            "confusion": Counter(pairs),
            "confused": confused,
            "shown": shown,
            "totals": Counter(label for label, _ in pairs),
        }
