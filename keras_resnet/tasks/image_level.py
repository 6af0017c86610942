"""Tasks that answer for a whole image, with one dense layer on pooled features: labels, and numbers."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from keras_resnet.config.model import ModelRecord
from keras_resnet.data.targets import UNSURE, Labels, multi_hot
from keras_resnet.errors import UserError
from keras_resnet.files import PREDICTION_COLUMNS
from keras_resnet.tasks.base import Prediction, Task

if TYPE_CHECKING:
    from keras_resnet.data.dataset import Split
    from keras_resnet.models.heads import Head


@dataclass(frozen=True)
class Mistake:
    """An image that a report shows. Grad-CAM explains the output `column`."""

    index: int
    column: int
    caption: str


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


class ImageLevel(Task):
    """Answers and targets have a column for each class. These tasks have a linear probe, embeddings and Grad-CAM."""

    purpose = "answers for whole images"
    # What follows the dense layer: the name of a Keras activation, or a layer.
    activation: Any

    def head(self, record: ModelRecord) -> "Head":
        from keras_resnet.models.heads import dense_head

        return dense_head(record, len(self.class_names), self.activation)

    @abstractmethod
    def activate(self, logits: np.ndarray) -> np.ndarray:
        """The `activation` in NumPy: from the dense layer's output to answers."""

    @abstractmethod
    def logits(self, answers: np.ndarray) -> np.ndarray:
        """The inverse of `activate`."""

    @abstractmethod
    def losses(self, answers: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each image's loss."""

    @abstractmethod
    def ridge_targets(self, targets: np.ndarray) -> np.ndarray:
        """What a ridge regression is fitted to, on a scale of about 1. NaN where a target is unknown."""

    @abstractmethod
    def ridge_calibration(self, scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """The slope, and each column's offset, that make logits of a ridge regression's out-of-fold scores."""

    @abstractmethod
    def error_rate(self, answers: np.ndarray, targets: np.ndarray) -> float:
        """From 0 for perfect to about 1 for useless. It says how much fine-tuning could gain."""

    @abstractmethod
    def mistakes(self, answers: np.ndarray, targets: np.ndarray, count: int) -> list[Mistake]:
        """The worst first."""

    @abstractmethod
    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> list[Suspect]:
        """The images whose out-of-fold logits contradict their labels, worst first."""

    def explained_column(self, answers: np.ndarray) -> np.ndarray:
        """For each image, the output whose Grad-CAM explains its prediction."""
        return answers.argmax(1)

    def columns_of(self, names: Sequence[str]) -> list[int]:
        """Where each of these classes is in this task's outputs."""
        return list(range(len(names))) if tuple(names) == self.class_names else list(map(self.class_names.index, names))

    def averaged_with(self, others: Sequence[Self]) -> Self:
        """An ensemble's task: this one's classes, with the mean of the members' thresholds."""
        thresholds = [each.thresholds[each.columns_of(self.class_names)] for each in (self, *others)]
        return type(self)(self.class_names, np.mean(thresholds, 0), self.preprocessing)

    def answer(self, output: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        return output

    def collect(self, answers: Sequence[Any]) -> np.ndarray:
        return np.reshape(answers, (len(answers), -1 if answers else len(self.class_names)))

    def served_answer(self, row: Mapping[str, Any], sent: tuple[int, int], original: tuple[int, int]) -> np.ndarray:
        return np.asarray(row[self.output], np.float32)

    def report_values(self, answers: np.ndarray, targets: np.ndarray, split: "Split") -> dict[str, Any]:
        return {}


class ImageLabels(ImageLevel):
    """One class an image, or several. Answers are probabilities, and targets are 1, 0 or `UNSURE`."""

    purpose, output, csv_columns = "labels whole images", "probabilities", PREDICTION_COLUMNS

    def targets(self, labels: np.ndarray) -> np.ndarray:
        if len(labels) and not isinstance(labels[0], Labels):
            kind = type(labels[0]).__name__.lower()
            raise UserError(f"The model labels whole images, and the data has {kind}. Train a model on it.")
        return multi_hot(labels, len(self.class_names))

    def ridge_targets(self, targets: np.ndarray) -> np.ndarray:
        return np.where(targets == UNSURE, np.nan, targets)

    def error_rate(self, answers: np.ndarray, targets: np.ndarray) -> float:
        return 1 - self.measure(answers, targets, self.metric)

    def centred(self, values: np.ndarray) -> np.ndarray:
        """A head's kernel or bias, without any part that all classes share and that changes no probability."""
        return values

    @abstractmethod
    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        """True for each class that is predicted."""

    def hits(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """True for each image whose prediction is right in all that is known."""
        return ((self.decisions(probabilities) == (targets > 0)) | (targets == UNSURE)).all(1)

    def agreement(self, found: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
        # A user's own scores need not be probabilities.
        gap = np.abs(found - exact).max() / max(1, np.abs(exact).max())
        return float(self.hits(found, self.decisions(exact)).mean()), float(gap)

    @classmethod
    def in_words(cls, prediction: Prediction, class_names: Sequence[str]) -> str:
        pairs = zip(prediction["labels"], prediction["scores"], strict=True)
        return "; ".join(f"{label} {score:.1%}" for label, score in pairs) or "no label"

    def matches(self, row: Mapping[str, Any], output: np.ndarray, size: tuple[int, int]) -> bool:
        return self.served_prediction(row, len(row["labels"])) == self.prediction(output, len(row["labels"]))
