"""What every task provides. Keras and TensorFlow are imported only where they are used, so a client needs neither."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from keras_resnet.config.defaults import PHOTO_NETWORK, PRETRAINED_SEARCH_DEPTHS
from keras_resnet.config.model import ModelRecord
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.settings import RecipeName
from keras_resnet.data.boxes import Boxes
from keras_resnet.data.labels import UNSURE, multi_hot
from keras_resnet.errors import UserError
from keras_resnet.files import PREDICTION_COLUMNS
from keras_resnet.tasks.intervals import Groups

if TYPE_CHECKING:
    import keras

    from keras_resnet.data.dataset import Dataset, Split
    from keras_resnet.models.heads import Head
    from keras_resnet.models.pretrained.weights import Weights

# The key, in predictions and among served outputs, of whether an image is unlike the training data.
UNFAMILIAR = "unfamiliar"

Scores = dict[str, Any]
Prediction = dict[str, Any]
Table = tuple[Sequence[str], list[Sequence[Any]]]


class Sizes(NamedTuple):
    """Heights and widths in an export's graph, with a row for each picture."""

    original: Any
    # Before it is cropped or padded.
    resized: Any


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
    """`probabilities` and `targets` have a row for each image. With labels, that has a column for each class."""

    # Stored in models and runs, so it can never change.
    name: ClassVar[str]
    # The Keras name of the output's activation.
    activation: ClassVar[str]
    # The scores that can rank models: each one's key, and its name in messages.
    metrics: ClassVar[Mapping[str, str]]
    # The usual one of them: its key, its name, and its column in a run's history.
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
    # Whether the network gives a row for each cell of an image, which `postprocess` turns into its answer.
    dense_output: ClassVar[bool] = False
    # The keys that `serve` gives. A client tells the task by them, so each task needs a set of its own.
    served_outputs: ClassVar[frozenset[str]]
    csv_columns: ClassVar[tuple[str, ...]] = PREDICTION_COLUMNS
    # This task's part of a run's report, and whether mistakes with Grad-CAM and suspect labels follow it.
    template: ClassVar[str]
    reports_labels: ClassVar[bool] = True
    # The depths that a search tries with ImageNet weights, where the user names none.
    search_depths: ClassVar[tuple[int, ...]] = PRETRAINED_SEARCH_DEPTHS
    # The recipe that the task needs, if it has its own, and its pretrained network where the user names none.
    recipe: ClassVar[RecipeName | None] = None
    pretrained_network: ClassVar[tuple[tuple[str, Any], ...]] = tuple(PHOTO_NETWORK.items())
    # ImageNet weights that serve the task better than the usual ones of the same network.
    better_weights: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        class_names: Sequence[str],
        thresholds: Sequence[float] | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.class_names, self.preprocessing = tuple(class_names), preprocessing
        self.thresholds = np.full(len(class_names), 0.5) if thresholds is None else np.array(thresholds)

    def columns_of(self, names: Sequence[str]) -> list[int]:
        """Where each of these classes is in this task's outputs."""
        return list(range(len(names))) if tuple(names) == self.class_names else list(map(self.class_names.index, names))

    def require_labels(self, what: str) -> None:  # noqa: B027
        """Refuse `what` unless the task labels whole images."""

    @classmethod
    def require_boxes(cls, what: str) -> None:
        """Refuse `what` unless the task finds objects."""
        raise UserError(f"{what} needs a detector, and this model labels whole images.")

    def _only_for_labels(self) -> UserError:
        return UserError(f"This is for models that label whole images, and this model's task is {self.name!r}.")

    # The model

    @classmethod
    def preprocessing_for(cls, data: "Dataset") -> Preprocessing | None:
        """None where the network's usual one serves."""
        return None

    def head(self, record: ModelRecord) -> "Head":
        from keras_resnet.models.heads import dense_head

        return dense_head(record, len(self.class_names), self.activation)

    def build(self, record: ModelRecord, precision: str = "float32") -> "keras.Model":
        from keras_resnet.models.network import build

        return build(record, self.head(record), precision=precision)

    def postprocess(self, output: np.ndarray, size: tuple[int, int]) -> Any:
        """An image's answer, from the network's output for it and its height and width."""
        return output

    def collect(self, rows: Sequence[Any]) -> np.ndarray:
        """Several images' answers as one array."""
        return np.reshape(rows, (len(rows), -1 if rows else len(self.class_names)))

    def model_with(self, weights: "Weights") -> "keras.Model":
        model = self.build(weights.record)
        weights.load_into(model, head=True)
        return model

    # Training

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """From each image's list of class indices."""
        if len(labels) and isinstance(labels[0], Boxes):
            raise UserError("The model labels whole images, and the data has boxes. Train a detector on it.")
        return multi_hot(labels, len(self.class_names))

    def batch_targets(self, labels: np.ndarray, split_labels: np.ndarray) -> np.ndarray:
        """What the loss takes for images that are not augmented. All batches of the split get one shape."""
        return self.targets(labels)

    def sparse_targets(self, targets: np.ndarray) -> np.ndarray:
        """The same targets as class numbers, for a user's own loss, where the task `has_sparse_targets`."""
        return targets

    @abstractmethod
    def loss(self, label_smoothing: float = 0) -> "keras.losses.Loss":
        """On logits: a loss on clipped probabilities has no gradient where it is most wrong."""

    @abstractmethod
    def compile_arguments(self) -> dict[str, Any]:
        """The loss and metrics of a finished model, whose output is probabilities, for a user's own `fit`."""

    def accuracy_metric(self) -> "keras.metrics.Metric":
        """On logits, and named "accuracy"."""
        raise self._only_for_labels()

    def training_metrics(self) -> list["keras.metrics.Metric"]:
        return [self.accuracy_metric()]

    def calibration(self, scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """The slope, and each class's offset, that make logits of a regression's out-of-fold scores."""
        raise self._only_for_labels()

    def activate(self, logits: np.ndarray) -> np.ndarray:
        """The `activation` in NumPy: from logits to probabilities."""
        raise self._only_for_labels()

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The inverse of `activate`."""
        raise self._only_for_labels()

    def centred(self, values: np.ndarray) -> np.ndarray:
        """A head's kernel or bias, without any part that all classes share and that changes no probability."""
        return values

    def choose_thresholds(self, probabilities: np.ndarray, targets: np.ndarray) -> tuple[float, ...] | None:
        """From validation data. None where the task has no use for them."""
        return None

    # Scores

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        """True for each class that is predicted."""
        raise self._only_for_labels()

    def losses(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each image's cross-entropy."""
        raise self._only_for_labels()

    def hits(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """True for each image whose prediction is right in all that is known."""
        return ((self.decisions(probabilities) == (targets > 0)) | (targets == UNSURE)).all(1)

    def scorable(self, has_unknown: np.ndarray) -> np.ndarray:
        """True for each image that can be scored, given which have a label that the model lacks."""
        raise self._only_for_labels()

    def limited_to(
        self, columns: list[int], probabilities: np.ndarray, targets: np.ndarray
    ) -> tuple["Task", np.ndarray, np.ndarray]:
        """What scores only these classes, on `scorable` images. Where classes compete, all stay in the running."""
        return self, probabilities, targets

    @abstractmethod
    def epoch_metrics(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """For a run's history: at least the `history_column`."""

    @abstractmethod
    def score(self, probabilities: np.ndarray, targets: np.ndarray, groups: Groups = None) -> Scores:
        """For `evaluate`: at least "count", and each of the `metrics` with its 95% interval as f"{key}_interval"."""

    def for_validation(self, probabilities: np.ndarray, targets: np.ndarray, groups: Groups) -> "Task":
        """What scores these images without the advantage that the thresholds were chosen on them."""
        return self

    @abstractmethod
    def resampled(self, probabilities: np.ndarray, targets: np.ndarray, counts: np.ndarray, metric: str) -> np.ndarray:
        """One of the `metrics` under each row of `counts`, which says how often each image is counted."""

    def measure(self, probabilities: np.ndarray, targets: np.ndarray, metric: str) -> float:
        return float(self.resampled(probabilities, targets, np.ones((1, len(targets)), int), metric)[0])

    def credits(self, probabilities: np.ndarray, targets: np.ndarray, metric: str) -> np.ndarray | None:
        """What each image adds to the metric, if that is a sum over images. It allows an exact paired test."""
        return None

    @classmethod
    def ranking_metric(cls, asked: str | None, labels: np.ndarray) -> str:
        """The key of the score that ranks models on data with these labels. `asked` is its key or its name."""
        if asked is None:
            return cls.metric
        names = {title.lower().replace(" ", "_"): key for key, title in cls.metrics.items()}
        if not (key := (names | {key: key for key in cls.metrics}).get(asked.replace("-", "_").replace(" ", "_"))):
            choices = ", ".join(key.replace("top1", "accuracy") for key in cls.metrics)
            raise UserError(f"--metric {asked} is no score of the task {cls.name}. Choose one of: {choices}.")
        return key

    @classmethod
    def ranking_note(cls, metric: str, asked: bool) -> str:
        why = "" if asked or metric == cls.metric else ", since the classes are imbalanced. --metric chooses another"
        return f"The score that ranks is {cls.metrics[metric]}{why}."

    @classmethod
    def describe(cls, scores: Scores, key: str | None = None) -> str:
        value, interval = scores[key or cls.metric], scores.get(f"{key or cls.metric}_interval")
        return f"{value:.2%}" + (f" (95% interval {span(interval)})" if interval else "")

    @classmethod
    def summary(cls, scores: Scores) -> list[str]:
        """The lines that `evaluate` prints."""
        lines = [f"{title}: {cls.describe(scores, key)}" for key, title in cls.metrics.items()]
        return [line if line.startswith("mAP") else line[0].upper() + line[1:] for line in lines]

    @classmethod
    def baseline(cls, scores: Scores, model: str = "the model") -> str | None:
        """A sentence on what a model that ignores the image would score."""
        return None

    @classmethod
    @abstractmethod
    def class_table(cls, scores: Scores) -> Table:
        """The headings and rows of the table of scores by class."""

    # Predictions

    @abstractmethod
    def prediction(self, probabilities: np.ndarray, top: int) -> Prediction:
        """One image's line of `predict --json`, with "labels" and "scores", best first."""

    @classmethod
    def in_words(cls, prediction: Prediction) -> str:
        """What `predict` prints of an image."""
        pairs = zip(prediction["labels"], prediction["scores"], strict=True)
        return "; ".join(f"{label} {score:.1%}" for label, score in pairs) or "no label"

    @classmethod
    @abstractmethod
    def csv_rows(cls, prediction: Prediction) -> list[dict[str, Any]]:
        """An image's rows in `predict --csv`, each with the `csv_columns` that the prediction itself lacks."""

    # Exports

    def classes_in(self, columns: int) -> int:
        """How many classes a network has, by the length of its output's last axis."""
        return columns

    @abstractmethod
    def serve(self, probabilities: Any, ok: Any, sizes: Sizes) -> dict[str, Any]:
        """An export's `served_outputs`, as TensorFlow tensors. `ok` is false for an image that failed to decode."""

    @classmethod
    @abstractmethod
    def served_prediction(cls, row: Mapping[str, Any], top: int) -> Prediction:
        """The `prediction` that a server's row stands for."""

    def served_answers(self, reply: Mapping[str, np.ndarray], size: tuple[int, ...]) -> np.ndarray:
        """What `postprocess` would give, from an export's outputs for pictures of this size."""
        return reply["probabilities"]

    def rescaled(self, answer: Any, size: tuple[int, int]) -> Any:
        """The answer for the same picture at another size."""
        return answer

    def follows_from(self, row: Mapping[str, Any], output: np.ndarray, size: tuple[int, int]) -> bool:
        """Whether a server's row says what the network's output for that picture does."""
        return self.served_prediction(row, len(row["labels"])) == self.prediction(output, len(row["labels"]))

    def score_outputs(self, outputs: np.ndarray, labels: np.ndarray) -> Scores:
        """`score`, from the network's outputs for a split's images and that split's labels."""
        return self.score(outputs, self.targets(labels))

    def agreement(self, found: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
        """The share of predictions that two networks' outputs have in common, and the largest gap in a probability."""
        return float(self.hits(found, self.decisions(exact)).mean()), float(np.abs(found - exact).max())

    @classmethod
    def compared_in(cls, images: str) -> str:
        """What that is a share of, in words."""
        return images

    # Reports

    def mistakes(self, probabilities: np.ndarray, targets: np.ndarray, count: int) -> list[Mistake]:
        """The most confident, worst first."""
        raise self._only_for_labels()

    def suspects(self, logits: np.ndarray, targets: np.ndarray) -> list[Suspect]:
        """The images whose out-of-fold logits contradict their labels, worst first."""
        raise self._only_for_labels()

    def explained_class(self, probabilities: np.ndarray) -> np.ndarray:
        """For each image, the class whose Grad-CAM explains its prediction."""
        raise self._only_for_labels()

    def report_values(self, probabilities: np.ndarray, targets: np.ndarray, split: "Split") -> dict[str, Any]:
        """What the `template` needs beside the scores."""
        return {}


def percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.1%}"


def span(interval: Sequence[float] | None) -> str | None:
    return f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else None


def class_means(rows: np.ndarray) -> np.ndarray:
    """Each row's mean over the classes that have a score, or 0 where none has."""
    return np.nansum(rows, 1) / np.maximum(np.isfinite(rows).sum(1), 1)


def none_if_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
