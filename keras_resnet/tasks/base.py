"""What every task has. Keras and TensorFlow are imported only where they are used, so a client needs neither."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from keras_resnet.config.model import ModelInterface, ModelRecord
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.recipe import RecipeName
from keras_resnet.config.settings import PHOTO_NETWORK, PRETRAINED_SEARCH_DEPTHS
from keras_resnet.errors import UserError
from keras_resnet.tasks.metrics import Groups, Metric, Scores

if TYPE_CHECKING:
    import keras

    from keras_resnet.data.dataset import Dataset, Split
    from keras_resnet.models.heads import Head
    from keras_resnet.models.pretrained.weights import Weights

# The key, in predictions and among served outputs, of whether an image is unlike the training data.
UNFAMILIAR = "unfamiliar"

# An image's line of `predict --json`.
Prediction = dict[str, Any]
ScoreTable = tuple[Sequence[str], list[Sequence[Any]]]
Kind = TypeVar("Kind", bound="Task")


class Sizes(NamedTuple):
    """Heights and widths in an export's graph, with a row for each picture."""

    original: Any
    # Before it is cropped or padded.
    resized: Any


@dataclass(frozen=True)
class Defaults:
    """What a task trains where the user says nothing."""

    # Only where the task needs a recipe of its own.
    recipe: RecipeName | None = None
    pretrained_network: Mapping[str, Any] = field(default_factory=PHOTO_NETWORK.copy)
    search_depths: tuple[int, ...] = PRETRAINED_SEARCH_DEPTHS
    # ImageNet weights that serve the task better than the usual ones of the same network.
    better_weights: Mapping[str, str] = field(default_factory=dict)


class Task(ABC):
    """An image's `answer` is what the model says of it, such as each class's probability, or its boxes.

    `answers` and `targets` have a row for each image. The task's part of a report is the template of its name.
    """

    # Stored in models and runs, so it can never change.
    name: ClassVar[str]
    # What the task's models do, for messages.
    purpose: ClassVar[str]
    # What one of its `class_names` is called in reports, and several.
    class_nouns: ClassVar = ("class", "classes")
    # The name of an answer among a predictor's outputs.
    output: ClassVar[str]
    # The keys that `serve` gives. A client tells the task by them, so each task needs a set of its own.
    served_outputs: ClassVar[frozenset[str]]
    # They must begin as one of `files.PREDICTION_HEADERS`.
    csv_columns: ClassVar[tuple[str, ...]]
    # The scores that can rank models, by key, the key of the usual one, and that of the score that ranks classes.
    metrics: ClassVar[Mapping[str, Metric]]
    metric: ClassVar[str]
    class_metric: ClassVar[str]
    # Why `ranking_metric` may choose another than the usual one.
    other_metric_reason: ClassVar[str] = "the classes are imbalanced"
    defaults: ClassVar[Defaults] = Defaults()

    def __init__(
        self,
        class_names: Sequence[str],
        thresholds: Sequence[float] | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.class_names, self.preprocessing = tuple(class_names), preprocessing
        self.thresholds = np.full(len(class_names), 0.5) if thresholds is None else np.array(thresholds)

    @classmethod
    def of(cls, interface: ModelInterface) -> Self:
        return cls(interface.class_names, interface.thresholds, interface.preprocessing)

    # The head and the loss

    @classmethod
    def fields_for(cls, data: "Dataset") -> dict[str, Any]:
        """The fields of a new model's interface that follow from its training data."""
        return {}

    @abstractmethod
    def head(self, record: ModelRecord) -> "Head": ...

    def build(self, record: ModelRecord, precision: str = "float32") -> "keras.Model":
        from keras_resnet.models.network import build

        return build(record, self.head(record), precision=precision)

    def model_with(self, weights: "Weights") -> "keras.Model":
        model = self.build(weights.record)
        weights.load_into(model, head=True)
        return model

    @abstractmethod
    def targets(self, labels: np.ndarray) -> np.ndarray:
        """From a split's labels. Those of another task are refused."""

    def batch_targets(self, labels: np.ndarray, split_labels: np.ndarray) -> np.ndarray:
        """What the loss takes for images that are not augmented. All batches of the split get one shape."""
        return self.targets(labels)

    @abstractmethod
    def training_loss(self, label_smoothing: float = 0) -> dict[str, Any]:
        """The "loss" and "metrics" of `compile`, on logits: clipped probabilities have no gradient where most wrong."""

    @abstractmethod
    def compile_arguments(self) -> dict[str, Any]:
        """The same for a finished model's own output, in a user's own `fit`."""

    def calibrated(self, answers: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        """The fields of a trained model's interface that follow from held-out answers, such as its thresholds."""
        return {}

    # Scores

    @abstractmethod
    def epoch_metrics(self, answers: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """For a run's history: at least the usual metric's `column`."""

    @abstractmethod
    def score(self, answers: np.ndarray, targets: np.ndarray, groups: Groups = None) -> Scores:
        """For `evaluate`: at least "count", and each of the `metrics` with its 95% interval as f"{key}_interval"."""

    @abstractmethod
    def resampled(self, answers: np.ndarray, targets: np.ndarray, counts: np.ndarray, metric: str) -> np.ndarray:
        """One of the `metrics` under each row of `counts`, which says how often each image is counted."""

    def measure(self, answers: np.ndarray, targets: np.ndarray, metric: str) -> float:
        return float(self.resampled(answers, targets, np.ones((1, len(targets)), int), metric)[0])

    def for_validation(self, answers: np.ndarray, targets: np.ndarray, groups: Groups) -> "Task":
        """What scores these images without the advantage that the thresholds were chosen on them."""
        return self

    @classmethod
    def ranking_metric(cls, asked: str | None, labels: np.ndarray) -> str:
        """The key of the score that ranks models on data with these labels. `asked` is its key or its title."""
        names = {metric.title.lower().replace(" ", "_"): key for key, metric in cls.metrics.items()}
        key = (asked or cls.metric).replace("-", "_").replace(" ", "_")
        if (key := names.get(key, key)) not in cls.metrics:
            choices = ", ".join(metric.column for metric in cls.metrics.values())
            raise UserError(f"--metric {asked} is no score of the task {cls.name}. Choose one of: {choices}.")
        return key

    @classmethod
    def baseline(cls, scores: Scores, model: str = "the model") -> str | None:
        """A sentence on what a model that ignores the image would score."""
        return None

    @classmethod
    def summary(cls, scores: Scores) -> list[str]:
        """The lines that `evaluate` prints."""
        lines = [f"{metric.heading}: {metric.describe(scores)}" for metric in cls.metrics.values()]
        return [*lines, *filter(None, [cls.baseline(scores)])]

    @classmethod
    @abstractmethod
    def class_table(cls, scores: Scores) -> ScoreTable:
        """The headings and rows of the table of scores by class."""

    @abstractmethod
    def report_values(self, answers: np.ndarray, targets: np.ndarray, split: "Split") -> dict[str, Any]:
        """What the task's template needs beside the scores."""

    # Answers

    @abstractmethod
    def answer(self, output: np.ndarray, size: tuple[int, int]) -> Any:
        """From the network's output for an image, and that image's height and width."""

    @abstractmethod
    def collect(self, answers: Sequence[Any]) -> np.ndarray:
        """Several images' answers as one array."""

    @abstractmethod
    def agreement(self, found: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
        """The share of predictions that two networks' outputs have in common, and their largest gap, free of units."""

    @abstractmethod
    def prediction(self, answer: Any, top: int) -> Prediction: ...

    @classmethod
    @abstractmethod
    def in_words(cls, prediction: Prediction, class_names: Sequence[str]) -> str:
        """What `predict` prints of an image. `class_names` is empty for a server's reply."""

    @classmethod
    @abstractmethod
    def csv_rows(cls, prediction: Prediction, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """An image's rows in `predict --csv`, each with the `csv_columns` that the prediction itself lacks."""

    # Served outputs

    @abstractmethod
    def serve(self, output: Any, ok: Any, sizes: Sizes) -> dict[str, Any]:
        """An export's `served_outputs`, as TensorFlow tensors. `ok` is false for an image that failed to decode."""

    @classmethod
    @abstractmethod
    def served_prediction(cls, row: Mapping[str, Any], top: int) -> Prediction:
        """The `prediction` that a server's row stands for."""

    @abstractmethod
    def served_answer(self, row: Mapping[str, Any], sent: tuple[int, int], original: tuple[int, int]) -> Any:
        """The `answer` that an export's row stands for. The picture may have been `sent` smaller than it is."""

    @abstractmethod
    def matches(self, row: Mapping[str, Any], output: np.ndarray, size: tuple[int, int]) -> bool:
        """Whether a server's row says what the network's output for that picture does."""


def require(task: Task | type[Task], kind: type[Kind], what: str) -> Kind:
    """The task, if it is of the kind that `what` needs."""
    if not issubclass(task if isinstance(task, type) else type(task), kind):
        raise UserError(f"{what} is for a model that {kind.purpose}, and this one {task.purpose}.")
    return task  # type: ignore[return-value]
