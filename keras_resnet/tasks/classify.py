"""One class an image."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from keras_resnet.errors import UserError
from keras_resnet.tasks.base import Mistake, Prediction, Scores, Sizes, Suspect, Table, Task, none_if_nan, percent

if TYPE_CHECKING:
    import keras

    from keras_resnet.data.dataset import Split

TOP = 5
# A report lists the commonest confusions where a matrix is hard to scan, and leaves out one that would not fit.
SCANNABLE_CLASSES, MAX_MATRIX_CLASSES, SHOWN_CONFUSIONS = 10, 40, 15


def wilson_interval(correct: int, count: int) -> list[float]:
    """The 95% interval of a proportion, which holds for small counts and for accuracy near one."""
    from scipy import stats

    return list(map(float, stats.binomtest(correct, count).proportion_ci(method="wilson")))


class Classify(Task):
    name, activation = "classify", "softmax"
    metric, metric_title, history_column = "top1", "accuracy", "accuracy"
    scores_decisions = flags_unfamiliar = True
    has_sparse_targets = True
    served_outputs = frozenset({"probabilities", "labels", "scores"})
    class_metric = "recall"
    template = "classify.html"

    def targets(self, labels: np.ndarray) -> np.ndarray:
        targets = super().targets(labels)
        if any(len(row) != 1 for row in labels):
            raise UserError("The model gives one class an image, but the data has several labels an image, or none.")
        return targets

    def sparse_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets.argmax(1).astype(np.int32)

    def loss(self, label_smoothing: float = 0) -> "keras.losses.Loss":
        import keras

        return keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=label_smoothing, dtype="float32")

    def compile_arguments(self) -> dict[str, Any]:
        return {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}

    def accuracy_metric(self) -> "keras.metrics.Metric":
        import keras

        return keras.metrics.CategoricalAccuracy("accuracy")

    def calibration(self, scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        from scipy import optimize

        # As Platt's, the targets allow for one mistake more, so that a faultless set gives no infinite slope.
        doubt = 1 / (len(targets) + 2)
        soft = targets * (1 - doubt) + doubt / targets.shape[1]
        best = optimize.minimize_scalar(
            lambda log: -(soft * special.log_softmax(np.exp(log) * scores, 1)).sum(), bounds=(-2, 5)
        )
        return float(np.exp(best.x)), np.zeros(targets.shape[1])

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(logits, 1)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(probabilities, 1e-38, dtype=float))

    def centred(self, values: np.ndarray) -> np.ndarray:
        return values - values.mean(-1, keepdims=True)

    def scorable(self, has_unknown: np.ndarray) -> np.ndarray:
        return ~has_unknown

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        return np.arange(probabilities.shape[1]) == probabilities.argmax(1, keepdims=True)

    def losses(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -np.log(np.maximum((probabilities * targets).sum(1), 1e-12))

    def epoch_metrics(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        loss, accuracy = self.losses(probabilities, targets).mean(), self.hits(probabilities, targets).mean()
        return {"loss": float(loss), "accuracy": float(accuracy)}

    def score(self, probabilities: np.ndarray, targets: np.ndarray) -> Scores:
        from sklearn.metrics import precision_recall_fscore_support

        labels, ranked = targets.argmax(1), np.argsort(-probabilities, axis=1, kind="stable")[:, :TOP]
        hits, count = ranked == labels[:, None], len(labels)
        scores: Scores = {}
        for name, correct in ("top1", int(hits[:, 0].sum())), ("top5", int(hits.sum())):
            scores |= {name: correct / count, f"{name}_interval": wilson_interval(correct, count)}
        per_class = precision_recall_fscore_support(labels, ranked[:, 0], average=None, zero_division=np.nan)
        classes = [
            {
                "name": self.class_names[index],
                "precision": none_if_nan(precision),
                "recall": none_if_nan(recall),
                "count": int(n),
            }
            for index, precision, recall, _, n in zip(np.union1d(labels, ranked[:, 0]), *per_class, strict=True)
        ]
        return scores | {"count": count, "loss": float(self.losses(probabilities, targets).mean()), "classes": classes}

    @classmethod
    def summary(cls, scores: Scores) -> list[str]:
        return [f"Top-1: {cls.describe(scores)}", f"Top-5: {cls.describe(scores, 'top5')}"]

    @classmethod
    def class_table(cls, scores: Scores) -> Table:
        rows = [
            (row["name"], percent(row["precision"]), percent(row["recall"]), row["count"]) for row in scores["classes"]
        ]
        return ("class", "precision", "recall", "images"), list(rows)

    def prediction(self, probabilities: np.ndarray, top: int) -> Prediction:
        best = np.argsort(-probabilities, kind="stable")[:top].tolist()
        labels = [self.class_names[index] for index in best]
        return {"labels": labels, "indices": best, "scores": probabilities[best].tolist()}

    @classmethod
    def csv_rows(cls, prediction: Prediction) -> list[dict[str, Any]]:
        return [{"label": prediction["labels"][0], "index": prediction["indices"][0], "score": prediction["scores"][0]}]

    def serve(self, probabilities: Any, ok: Any, sizes: Sizes) -> dict[str, Any]:
        import tensorflow as tf

        scores, indices = tf.math.top_k(probabilities, min(TOP, len(self.class_names)))
        labels = tf.where(ok[:, None], tf.gather(list(self.class_names), indices), "")
        return {"probabilities": probabilities, "labels": labels, "scores": scores}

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
            Mistake(i, predicted[i], f"{names[labels[i]]} taken for {names[predicted[i]]}", probabilities[i].max())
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

    def explained_class(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(1)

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
