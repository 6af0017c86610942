"""What every task provides. Keras and TensorFlow are imported only where they are used, so a client needs neither."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from keras_resnet.config.model import ModelRecord
from keras_resnet.data.labels import multi_hot

if TYPE_CHECKING:
    import keras

    from keras_resnet.models.pretrained.weights import Weights

# The key, in predictions and among served outputs, of whether an image is unlike the training data.
UNFAMILIAR = "unfamiliar"

Scores = dict[str, Any]
Prediction = dict[str, Any]
Table = tuple[Sequence[str], list[Sequence[Any]]]


@dataclass(frozen=True)
class Mistake:
    """An image that a report shows. Grad-CAM explains the class `label`."""

    index: int
    label: int
    caption: str
    confidence: float


@dataclass(frozen=True)
class Suspect:
    """An image whose label is probably wrong. With several labels an image, `label` and `suggested` are lists."""

    index: int
    label: str | list[str]
    suggested: str | list[str]
    confidence: float

    @staticmethod
    def words(label: str | list[str]) -> str:
        return label if isinstance(label, str) else ", ".join(label) or "no label"


class Task(ABC):
    """`probabilities` and `targets` have a row for each image and a column for each class."""

    # Stored in models and runs, so it can never change.
    name: ClassVar[str]
    # The Keras name of the output's activation.
    activation: ClassVar[str]
    # The key of the score that ranks models, its name in messages, and its column in a run's history.
    metric: ClassVar[str]
    metric_title: ClassVar[str]
    history_column: ClassVar[str]
    # The key of the score that ranks classes, in a report of the weakest.
    class_metric: ClassVar[str]
    # Whether that score depends on the predicted classes alone, and not on their probabilities.
    scores_decisions: ClassVar[bool] = False
    # Whether its predictions have the key `UNFAMILIAR`.
    flags_unfamiliar: ClassVar[bool] = False
    # Whether a class number can stand for an image's target.
    has_sparse_targets: ClassVar[bool] = False
    # The keys that `serve` gives. A client tells the task by them, so each task needs a set of its own.
    served_outputs: ClassVar[frozenset[str]]
    # This task's part of a run's report.
    template: ClassVar[str]

    def __init__(self, class_names: Sequence[str], thresholds: Sequence[float] | None = None) -> None:
        self.class_names = tuple(class_names)
        self.thresholds = np.full(len(class_names), 0.5) if thresholds is None else np.array(thresholds)

    def columns_of(self, names: Sequence[str]) -> list[int]:
        """Where each of these classes is in this task's outputs."""
        return list(range(len(names))) if tuple(names) == self.class_names else list(map(self.class_names.index, names))

    # The model

    def build(self, record: ModelRecord, precision: str = "float32") -> "keras.Model":
        from keras_resnet.models.heads import dense_head
        from keras_resnet.models.network import build

        return build(record, dense_head(record, len(self.class_names), self.activation), precision=precision)

    def model_with(self, weights: "Weights") -> "keras.Model":
        model = self.build(weights.record)
        weights.load_into(model, head=True)
        return model

    # Training

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """From each image's list of class indices."""
        return multi_hot(labels, len(self.class_names))

    def sparse_targets(self, targets: np.ndarray) -> np.ndarray:
        """The same targets as class numbers, for a user's own loss, where the task `has_sparse_targets`."""
        return targets

    @abstractmethod
    def loss(self, label_smoothing: float = 0) -> "keras.losses.Loss":
        """On logits: a loss on clipped probabilities has no gradient where it is most wrong."""

    @abstractmethod
    def accuracy_metric(self) -> "keras.metrics.Metric":
        """On logits, and named "accuracy"."""

    @abstractmethod
    def calibration(self, scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """The slope, and each class's offset, that make logits of a regression's out-of-fold scores."""

    @abstractmethod
    def activate(self, logits: np.ndarray) -> np.ndarray:
        """The `activation` in NumPy: from logits to probabilities."""

    @abstractmethod
    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The inverse of `activate`."""

    def centred(self, values: np.ndarray) -> np.ndarray:
        """A head's kernel or bias, without any part that all classes share and that changes no probability."""
        return values

    def choose_thresholds(self, probabilities: np.ndarray, targets: np.ndarray) -> tuple[float, ...] | None:
        """From validation data. None where the task has no use for them."""
        return None

    # Scores

    @abstractmethod
    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        """True for each class that is predicted."""

    @abstractmethod
    def losses(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each image's cross-entropy."""

    def hits(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """True for each image whose prediction is wholly right."""
        return (self.decisions(probabilities) == (targets > 0)).all(1)

    @abstractmethod
    def scorable(self, has_unknown: np.ndarray) -> np.ndarray:
        """True for each image that can be scored, given which have a label that the model lacks."""

    def limited_to(
        self, columns: list[int], probabilities: np.ndarray, targets: np.ndarray
    ) -> tuple["Task", np.ndarray, np.ndarray]:
        """What scores only these classes, on `scorable` images. Where classes compete, all stay in the running."""
        return self, probabilities, targets

    @abstractmethod
    def epoch_metrics(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """For a run's history: "loss", "accuracy" and the `history_column`."""

    @abstractmethod
    def score(self, probabilities: np.ndarray, targets: np.ndarray) -> Scores:
        """For `evaluate`: at least "count", "loss", the `metric`, and its 95% interval as f"{metric}_interval"."""

    @classmethod
    def describe(cls, scores: Scores, key: str | None = None) -> str:
        low, high = scores[f"{key or cls.metric}_interval"]
        return f"{scores[key or cls.metric]:.2%} (95% interval {low:.1%} to {high:.1%})"

    @classmethod
    @abstractmethod
    def summary(cls, scores: Scores) -> list[str]:
        """The lines that `evaluate` prints."""

    @classmethod
    @abstractmethod
    def class_table(cls, scores: Scores) -> Table:
        """The headings and rows of the table of scores by class."""

    # Predictions

    @abstractmethod
    def prediction(self, probabilities: np.ndarray, top: int) -> Prediction:
        """One image's line of `predict --json`, with "labels" and "scores", best first."""

    @classmethod
    @abstractmethod
    def csv_cells(cls, prediction: Prediction) -> tuple[Any, Any, Any]:
        """The label, index and score columns of `predict --csv`."""

    @abstractmethod
    def serve(self, probabilities: Any, ok: Any) -> dict[str, Any]:
        """An export's `served_outputs`, as TensorFlow tensors. `ok` is false for an image that failed to decode."""

    @classmethod
    @abstractmethod
    def served_prediction(cls, row: Mapping[str, Any], top: int) -> Prediction:
        """The `prediction` that a server's row stands for."""

    # Reports

    @abstractmethod
    def mistakes(self, probabilities: np.ndarray, targets: np.ndarray, count: int) -> list[Mistake]:
        """The most confident, worst first."""

    @abstractmethod
    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> list[Suspect]:
        """The images whose out-of-fold logits contradict their labels, worst first."""

    @abstractmethod
    def explained_class(self, probabilities: np.ndarray) -> np.ndarray:
        """For each image, the class whose Grad-CAM explains its prediction."""

    def report_values(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        """What the `template` needs beside the scores."""
        return {}


def percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.1%}"


def none_if_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
