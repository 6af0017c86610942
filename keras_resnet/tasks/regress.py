"""One number an image, or several. `class_names` are the targets' names, and answers are in the user's units."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from keras_resnet.config.model import ModelInterface, TargetScale
from keras_resnet.data.targets import Numbers
from keras_resnet.errors import UserError
from keras_resnet.tasks.base import Prediction, ScoreTable, Sizes
from keras_resnet.tasks.image_level import ImageLevel, Mistake, Suspect
from keras_resnet.tasks.metrics import (
    Bootstrap,
    Groups,
    Metric,
    Scores,
    by_key,
    class_means,
    group_numbers,
    none_if_nan,
)

if TYPE_CHECKING:
    from keras_resnet.data.dataset import Dataset, Split

# Even the largest of fewer held-out errors covers less.
COVERAGE, LEAST_ERRORS = 0.9, 9
# A label is suspect where its error is this many times the median one. Under Laplace's law, 1.6% of sound labels are.
SUSPECT_ERROR = 6
# Two networks agree on an image where no value differs by more than this many standard deviations.
SAME_VALUE = 0.1
SHOWN_TARGETS = 8
ANSWER = ("values", "low", "high")


class Regress(ImageLevel):
    """The dense layer gives standardised values, and the layer after it the user's units. NaN is an unknown target."""

    name, purpose, output = "regress", "predicts numbers", "values"
    metrics = by_key(
        Metric("mae", "MAE", sign=-1, is_share=False),
        Metric("rmse", "RMSE", sign=-1, is_share=False),
        Metric("r2", "R²", is_share=False),
    )
    metric, class_metric = "mae", "r2"
    served_outputs = frozenset(ANSWER)
    csv_columns = ("file", "target", "value", "low", "high", "error")
    class_nouns, other_metric_reason = ("target", "targets"), "the targets may have different units"
    # A value for each target. `margin` is half the width of its interval.
    mean: np.ndarray
    std: np.ndarray
    margin: np.ndarray

    @classmethod
    def of(cls, interface: ModelInterface) -> Self:
        task = super().of(interface)
        scales = interface.target_scales or [TargetScale()] * len(interface.class_names)
        task.mean, task.std, task.margin = np.array([(each.mean, each.std, each.margin) for each in scales]).T
        return task

    # The head and the loss

    @classmethod
    def fields_for(cls, data: "Dataset") -> dict[str, Any]:
        """Until held-out errors are known, the margin is that of always answering the median."""
        targets = cls(data.class_names).targets(data.splits["train"].labels)
        for name, column in zip(data.class_names, targets.T, strict=True):
            if len(np.unique(column[~np.isnan(column)])) < 2:
                raise UserError(f"The training images have fewer than two values of {name!r}. Leave it out.")
        mean, std = np.nanmean(targets, 0, dtype=float), np.nanstd(targets, 0, dtype=float)
        return _scales(mean, std, _margins(np.nanmedian(targets, 0) - targets))

    def calibrated(self, answers: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        margins, few = _margins(answers - targets), (~np.isnan(targets)).sum(0) < LEAST_ERRORS
        return _scales(self.mean, self.std, np.where(few, np.fmax(margins, self.margin), margins))

    @property
    def activation(self) -> Any:
        import keras

        from keras_resnet.models.names import PREDICTIONS

        scale, offset = self.std.squeeze().tolist(), self.mean.squeeze().tolist()
        return keras.layers.Rescaling(scale, offset, name=PREDICTIONS, dtype="float32")

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return logits * self.std + self.mean

    def logits(self, answers: np.ndarray) -> np.ndarray:
        return (answers - self.mean) / self.std

    def ridge_targets(self, targets: np.ndarray) -> np.ndarray:
        return self.logits(targets)

    def ridge_calibration(self, scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return 1, np.zeros(targets.shape[1])

    def targets(self, labels: np.ndarray) -> np.ndarray:
        if len(labels) and not isinstance(labels[0], Numbers):
            raise UserError("The model predicts numbers, and the data has none. Give a list with a column of them.")
        rows = np.full((len(labels), len(self.class_names)), np.nan, np.float32)
        for row, numbers in zip(rows, labels, strict=True):
            row[list(numbers.columns)] = numbers.values
        return rows

    def training_loss(self, label_smoothing: float = 0) -> dict[str, Any]:
        """Huber's, so that a wild label can't throw the weights far."""
        import keras
        from keras import ops

        mean, std = self.mean.astype(np.float32), self.std.astype(np.float32)

        def errors(targets: Any, logits: Any) -> Any:
            return ops.where(ops.isnan(targets), 0.0, logits - (ops.nan_to_num(targets) - mean) / std)

        def huber(targets: Any, logits: Any) -> Any:
            return keras.losses.huber(ops.zeros_like(logits), errors(targets, logits))

        def mae(targets: Any, logits: Any) -> Any:
            known = ops.sum(ops.cast(~ops.isnan(targets), "float32"), -1)
            return ops.sum(ops.abs(errors(targets, logits)) * std, -1) / ops.maximum(known, 1.0)

        return {"loss": huber, "metrics": [mae]}

    def compile_arguments(self) -> dict[str, Any]:
        return {"loss": "mae", "metrics": ["mae"]}

    def losses(self, answers: np.ndarray, targets: np.ndarray) -> np.ndarray:
        errors = np.where(np.isnan(targets), 0, np.abs(answers - targets) / self.std)
        return np.where(errors < 1, errors**2 / 2, errors - 0.5).mean(1)

    def averaged_with(self, others: Sequence[Self]) -> Self:
        members = [(each, each.columns_of(self.class_names)) for each in (self, *others)]
        task = type(self)(self.class_names, None, self.preprocessing)
        task.mean, task.std, task.margin = self.mean, self.std, np.mean([t.margin[n] for t, n in members], 0)
        return task

    # Scores

    def epoch_metrics(self, answers: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        scores = {key: self.measure(answers, targets, key) for key in self.metrics}
        return {"loss": float(self.losses(answers, targets).mean()), **scores}

    def error_rate(self, answers: np.ndarray, targets: np.ndarray) -> float:
        """A model that explains none of the variance counts as a coin toss."""
        return float(np.clip((1 - self.measure(answers, targets, "r2")) / 2, 0, 1))

    def resampled(self, answers: np.ndarray, targets: np.ndarray, counts: np.ndarray, metric: str) -> np.ndarray:
        return class_means(_by_target(answers, targets, counts)[metric])

    def score(self, answers: np.ndarray, targets: np.ndarray, groups: Groups = None) -> Scores:
        """With several targets, each score is the mean of theirs, as in scikit-learn."""
        bootstrap, known = Bootstrap(group_numbers(groups, len(targets))), ~np.isnan(targets)
        medians = np.ma.median(np.ma.masked_invalid(targets), 0).filled(np.nan)
        own, constant = _by_target(answers, targets, bootstrap.counts), _by_target(medians, targets, bootstrap.counts)
        inside, scores = np.abs(answers - targets) <= self.margin, Scores()
        for key, metric in self.metrics.items():
            values = class_means(own[key])
            interval = bootstrap.t_interval(values, *((0, np.inf) if metric.sign < 0 else (-np.inf, 1)))
            scores |= {key: float(values[0]), f"{key}_interval": interval}
        by_target = [
            {"name": name, **{key: none_if_nan(own[key][0, n]) for key in self.metrics}}
            | {"median": none_if_nan(medians[n]), "median_mae": none_if_nan(constant["mae"][0, n])}
            | {"margin": float(self.margin[n]), "count": int(known[:, n].sum())}
            for n, name in enumerate(self.class_names)
        ]
        return scores | {
            "median": {key: float(class_means(constant[key])[0]) for key in self.metrics},
            "coverage": float(inside.sum() / known.sum()),
            "count": len(targets),
            "groups": bootstrap.groups,
            "loss": float(self.losses(answers, targets).mean()),
            "classes": by_target,
        }

    @classmethod
    def ranking_metric(cls, asked: str | None, labels: np.ndarray) -> str:
        """The mean error of several targets would follow the one with the smallest unit."""
        several = len({column for numbers in labels for column in numbers.present}) > 1
        return super().ranking_metric(asked or ("r2" if several else None), labels)

    @classmethod
    def baseline(cls, scores: Scores, model: str = "the model") -> str | None:
        median = scores["median"]
        figures = ", ".join(f"{metric} {metric.format(median[key])}" for key, metric in cls.metrics.items())
        verdict = f": no worse than {model}" if median["mae"] <= scores["mae"] else ""
        return f"Median baseline: always answering the median gives {figures}{verdict}."

    @classmethod
    def summary(cls, scores: Scores) -> list[str]:
        return [*super().summary(scores), f"{scores['coverage']:.1%} of the values lie inside their 90% interval."]

    @classmethod
    def class_table(cls, scores: Scores) -> ScoreTable:
        keys = ("mae", "median_mae", "rmse", "r2", "margin")
        rows: list[Any] = [
            (
                row["name"],
                *(None if row[key] is None else cls.metrics["mae"].format(row[key]) for key in keys),
                row["count"],
            )
            for row in scores["classes"]
        ]
        return ("target", "MAE", "the median's MAE", "RMSE", "R²", "90% interval, ±", "images"), rows

    # Answers

    def prediction(self, answer: np.ndarray, top: int) -> Prediction:
        # In float32, as an export adds them.
        values, margin = answer.astype(np.float32), self.margin.astype(np.float32)
        return {"values": values.tolist(), "low": (values - margin).tolist(), "high": (values + margin).tolist()}

    @classmethod
    def in_words(cls, prediction: Prediction, class_names: Sequence[str]) -> str:
        return "; ".join(
            "{} {} ({} to {})".format(name, *_rounded((value, low, high), high - low))
            for name, value, low, high in map(dict.values, cls.csv_rows(prediction, class_names))
        )

    @classmethod
    def csv_rows(cls, prediction: Prediction, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """A row for each target."""
        names = class_names or [f"target_{n}" for n in range(len(prediction["values"]))]
        rows = zip(names, *(prediction[key] for key in ANSWER), strict=True)
        return [dict(zip(cls.csv_columns[1:], row, strict=False)) for row in rows]

    def serve(self, output: Any, ok: Any, sizes: Sizes) -> dict[str, Any]:
        import tensorflow as tf

        margin = tf.where(ok[:, None], self.margin.astype(np.float32), 0.0)
        return {"values": output, "low": output - margin, "high": output + margin}

    @classmethod
    def served_prediction(cls, row: Mapping[str, Any], top: int) -> Prediction:
        return {key: list(map(float, row[key])) for key in ANSWER}

    def matches(self, row: Mapping[str, Any], output: np.ndarray, size: tuple[int, int]) -> bool:
        expected = self.prediction(output, 0)
        return all(np.allclose(row[key], expected[key], 1e-5, 1e-3 * self.std) for key in ANSWER)

    def agreement(self, found: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
        gaps = (np.abs(found - exact) / self.std).max(1)
        return float((gaps <= SAME_VALUE).mean()), float(gaps.max())

    # Reports

    def explained_column(self, answers: np.ndarray) -> np.ndarray:
        return self.logits(answers).argmax(1)

    def mistakes(self, answers: np.ndarray, targets: np.ndarray, count: int) -> list[Mistake]:
        errors, found = np.nan_to_num(np.abs(answers - targets) / self.std), []
        for i in np.argsort(-errors.max(1), kind="stable")[:count].tolist():
            n = int(errors[i].argmax())
            true, predicted = _rounded((targets[i, n], answers[i, n]), self.std[n])
            found.append(Mistake(i, n, f"{self.class_names[n]} {true} taken for {predicted}"))
        return found

    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> list[Suspect]:
        """The confidence is the share of sound labels with a smaller error, under Laplace's law."""
        answers = self.activate(logits)
        errors = np.abs(answers - targets)
        ratios = np.nan_to_num(errors / np.maximum(np.nanmedian(errors, 0), 1e-6 * self.std)).max(1)
        return [
            Suspect(i, self._named(targets[i]), self._named(answers[i]), float(1 - 0.5 ** ratios[i]))
            for i in np.argsort(-ratios, kind="stable").tolist()
            if ratios[i] > SUSPECT_ERROR
        ]

    def _named(self, row: np.ndarray) -> list[str]:
        known = np.flatnonzero(~np.isnan(row))
        return [f"{self.class_names[n]} {_rounded([row[n]], self.std[n])[0]}" for n in known]

    def report_values(self, answers: np.ndarray, targets: np.ndarray, split: "Split") -> dict[str, Any]:
        from matplotlib.figure import Figure

        from keras_resnet.reports.charts import Panel, style

        names = self.class_names[:SHOWN_TARGETS]
        rows, columns = math.ceil(len(names) / 2), min(2, len(names))
        figure = Figure(figsize=(5 * columns, 4.5 * rows), layout="constrained")
        for n, name in enumerate(names):
            axes, ends = figure.add_subplot(rows, columns, n + 1), np.array([answers[:, n].min(), answers[:, n].max()])
            axes.fill_betweenx(ends, ends - self.margin[n], ends + self.margin[n], color="0.9")
            axes.axline((self.mean[n], self.mean[n]), slope=1, color="0.4", linewidth=1)
            axes.scatter(targets[:, n], answers[:, n], 12, alpha=0.6, linewidths=0)
            style(axes, Panel(f"true {name}", f"predicted {name}"))
        return {"scatter": figure}


def _scales(*columns: np.ndarray) -> dict[str, Any]:
    rows = np.transpose(columns).tolist()
    return {"target_scales": tuple(TargetScale(mean=mean, std=std, margin=margin) for mean, std, margin in rows)}


def _margins(errors: np.ndarray) -> np.ndarray:
    """Split conformal prediction: a new image's error is under the one of this rank with the promised probability."""
    known = [np.sort(np.abs(column[~np.isnan(column)])) for column in errors.T]
    return np.array(
        [own[min(len(own), math.ceil(COVERAGE * (len(own) + 1))) - 1] if len(own) else np.nan for own in known]
    )


def _by_target(answers: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each target's scores under each row of image counts. NaN where it has no value, or R² where they don't vary."""
    known, truth = ~np.isnan(targets), targets.astype(float)

    def mean(values: np.ndarray) -> np.ndarray:
        return counts @ np.where(known, values, 0) / (counts @ known)

    with np.errstate(invalid="ignore", divide="ignore"):
        # Centred first, so that large values lose no digits when squared.
        centred = truth - np.nansum(truth, 0) / known.sum(0)
        squares, variance = mean((answers - truth) ** 2), mean(centred**2) - mean(centred) ** 2
        r2 = np.where(variance > 1e-9 * mean(centred**2), 1 - squares / variance, np.nan)
        return {"mae": mean(np.abs(answers - truth)), "rmse": np.sqrt(squares), "r2": r2}


def _rounded(values: Sequence[float], spread: float) -> list[str]:
    """To the third digit of the spread."""
    decimals = max(0, 2 - math.floor(math.log10(spread))) if spread > 0 else 2
    return [f"{value:.{decimals}f}" for value in values]
