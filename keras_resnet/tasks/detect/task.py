"""Boxes around objects. A split's `answers` and `targets` are arrays of `Boxes`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_resnet.config.model import ModelRecord
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.settings import DEPTH
from keras_resnet.data.targets import PLAIN, Boxes
from keras_resnet.data.views import opencv, placement
from keras_resnet.errors import UserError
from keras_resnet.files import PREDICTION_COLUMNS
from keras_resnet.tasks.base import Defaults, Prediction, ScoreTable, Sizes, Task
from keras_resnet.tasks.detect.coco_scores import Scored, mean_of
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

if TYPE_CHECKING:
    from keras_resnet.data.dataset import Dataset, Split
    from keras_resnet.models.heads import Head

# Of boxes of one class that overlap by more than this IoU, only the best stays.
NMS_IOU = 0.6
MIN_SCORE, MAX_DETECTIONS = 0.02, 300
# The input's longer side grows past the usual one until nearly all boxes are four of the finest cells wide.
USUAL_SIDE, LARGEST_SIDE, SMALL_BOX, STRIDE = 320, 640, 16, 32
# pycocotools is slow, so an interval comes from few and small bootstrap samples.
RESAMPLES, RESAMPLED_IMAGES = 40, 300
SIDES = ("left", "top", "right", "bottom")


class Detect(Task):
    name, purpose, output = "detect", "finds objects", "boxes"
    metrics = by_key(Metric("map", "mAP"), Metric("map50", "mAP at IoU 0.5"))
    metric = class_metric = "map"
    served_outputs = frozenset({"boxes", "labels", "scores", "count", "confident"})
    csv_columns = (*PREDICTION_COLUMNS[:5], *SIDES)
    defaults = Defaults(
        recipe="detect",
        pretrained_network={"depth": DEPTH["imagenet"], "shortcut": "B"},
        # Each trial trains most of its layers, which is slow on a CPU at depth 50.
        search_depths=(18, 34),
        # These fine-tune to a higher mAP, although they classify less well.
        better_weights={f"timm/resnet{n}.a1_in1k": f"timm/resnet{n}.tv_in1k" for n in (18, 34, 50)},
    )

    # The model

    @classmethod
    def fields_for(cls, data: "Dataset") -> dict[str, Any]:
        """The pictures' own aspect, at a size that follows from the training boxes."""
        labels = data.splits["train"].labels
        sizes = np.array([boxes.size for boxes in labels])
        extents = np.concatenate([(b.pixels[:, 2:] - b.pixels[:, :2]) / max(b.size) for b in labels])
        small = np.quantile(np.sqrt(extents.prod(1)), 0.05) if len(extents) else 1
        side = min(LARGEST_SIDE, max(min(USUAL_SIDE, np.median(sizes.max(1))), SMALL_BOX / small))
        shares = np.quantile(sizes / sizes.max(1, keepdims=True), 0.8, axis=0)
        height, width = (STRIDE * math.ceil(share * side / STRIDE) for share in shares)
        return {"preprocessing": Preprocessing(height=height, width=width, pad=True)}

    def head(self, record: ModelRecord) -> "Head":
        from keras_resnet.models.heads import detection_head

        return detection_head(len(self.class_names))

    def answer(self, output: np.ndarray, size: tuple[int, int]) -> Boxes:
        """All detections in a picture of this size, best first."""
        from keras_resnet.models.heads import CLASSES, CORNERS

        assert self.preprocessing
        cells, classes = np.nonzero(output[:, CLASSES] > MIN_SCORE)
        corners, scores = output[cells, CORNERS].astype(float), output[:, CLASSES][cells, classes]
        # OpenCV takes left, top, width and height. It keeps classes apart only for boxes with no negative corner.
        rectangles = np.hstack([corners[:, :2] - corners.min(initial=0), corners[:, 2:] - corners[:, :2]])
        kept = opencv().dnn.NMSBoxesBatched(rectangles, scores, classes.astype(np.int32), 0, NMS_IOU)
        found = Boxes(corners, classes, np.full(len(cells), PLAIN), scores, self.preprocessing.shape[:2])
        found = found.take(np.array(kept[:MAX_DETECTIONS], int))
        return found.out_of(placement(size, self.preprocessing), size)

    def collect(self, answers: Sequence[Any]) -> np.ndarray:
        return np.fromiter(answers, object)

    # Training

    def targets(self, labels: np.ndarray) -> np.ndarray:
        if len(labels) and not isinstance(labels[0], Boxes):
            raise UserError("The model is a detector, and the data has no boxes. Give VOC, COCO or YOLO annotations.")
        return labels

    def batch_targets(self, labels: np.ndarray, split_labels: np.ndarray) -> np.ndarray:
        assert self.preprocessing
        size = self.preprocessing.shape[:2]
        placed = [each.moved(placement(each.size, self.preprocessing), size) for each in labels]
        return Boxes.packer(split_labels)(self.collect(placed))

    def training_loss(self, label_smoothing: float = 0) -> dict[str, Any]:
        from keras_resnet.models.losses import DetectionLoss

        return {"loss": DetectionLoss(from_logits=True)}

    def compile_arguments(self) -> dict[str, Any]:
        from keras_resnet.models.losses import DetectionLoss

        return {"loss": DetectionLoss()}

    def calibrated(self, answers: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        """The best F1 at IoU 0.5. The classes share it, because a rare one has too few boxes for its own."""
        scored = self._scored(answers, targets)
        outcomes = np.concatenate([scored.matches(index)[0] for index in range(len(targets))])
        scores = np.concatenate([boxes.scores for boxes in answers])[outcomes >= 0]
        order = np.argsort(-scores)
        found, wanted = np.cumsum(outcomes[outcomes >= 0][order]), sum((b.marks == PLAIN).sum() for b in targets)
        if not found.any():
            return {"thresholds": None}
        best = int(np.argmax(found / (np.arange(1, len(found) + 1) + wanted)))
        # Midway between the last score that is kept and the next.
        return {"thresholds": (float(np.r_[scores[order], MIN_SCORE][best : best + 2].mean()),) * len(self.class_names)}

    # Scores

    def epoch_metrics(self, answers: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        precision = self._scored(answers, targets).precision
        return {"map": mean_of(precision), "map50": mean_of(precision[0])}

    def score(self, answers: np.ndarray, targets: np.ndarray, groups: Groups = None) -> Scores:
        """A class that no scored image has a box of is in neither mean."""
        bootstrap = Bootstrap(group_numbers(groups, len(targets)), RESAMPLES, RESAMPLED_IMAGES)
        found, scores = self._scored(answers, targets).average_precisions(bootstrap.counts), Scores()
        for key in self.metrics:
            values = class_means(found[key])
            scores |= {key: float(values[0]), f"{key}_interval": bootstrap.interval(values)}
        boxes = np.concatenate([b.classes[b.marks == PLAIN] for b in targets])
        counts = np.bincount(boxes, minlength=len(self.class_names)).tolist()
        classes = [
            {"name": name, **{key: none_if_nan(found[key][0, n]) if count else None for key in self.metrics}}
            | {"map_interval": bootstrap.interval(found["map"][:, n], count) if count else None, "count": count}
            for n, (name, count) in enumerate(zip(self.class_names, counts, strict=True))
        ]
        return scores | {"count": len(targets), "groups": bootstrap.groups, "classes": classes}

    def resampled(self, answers: np.ndarray, targets: np.ndarray, counts: np.ndarray, metric: str) -> np.ndarray:
        return class_means(self._scored(answers, targets).average_precisions(counts)[metric])

    def _scored(self, answers: np.ndarray, targets: np.ndarray) -> Scored:
        return Scored(list(answers), list(targets), len(self.class_names))

    @classmethod
    def class_table(cls, scores: Scores) -> ScoreTable:
        rows: list[Any] = [
            (row["name"], percent(row["map"]), span(row.get("map_interval")), percent(row["map50"]), row["count"])
            for row in scores["classes"]
        ]
        return ("class", "average precision", "95% interval", "at IoU 0.5", "boxes"), rows

    # Predictions

    def confident(self, boxes: Boxes) -> Boxes:
        # In float32, as an export compares them.
        return boxes.take(boxes.scores.astype(np.float32) >= self.thresholds.astype(np.float32)[boxes.classes])

    def prediction(self, answer: Any, top: int) -> Prediction:
        """All the confident boxes, however many."""
        boxes = self.confident(answer)
        labels = [self.class_names[label] for label in boxes.classes]
        return {"boxes": boxes.pixels.round(2).tolist(), "labels": labels, "scores": boxes.scores.tolist()}

    @classmethod
    def in_words(cls, prediction: Prediction, class_names: Sequence[str]) -> str:
        rows = zip(prediction["labels"], prediction["scores"], prediction["boxes"], strict=True)
        return "; ".join(f"{label} {score:.1%} {list(map(round, box))}" for label, score, box in rows) or "no object"

    @classmethod
    def csv_rows(cls, prediction: Prediction, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """A row for each box. An image with none still gets one, which shows that it was read."""
        rows = zip(prediction["labels"], prediction["scores"], prediction["boxes"], strict=True)
        return [dict(zip(SIDES, box, strict=True), label=label, score=score) for label, score, box in rows] or [{}]

    # Exports

    def serve(self, output: Any, ok: Any, sizes: Sizes) -> dict[str, Any]:
        """A file that failed has an output of zeros, and so no boxes."""
        import tensorflow as tf

        from keras_resnet.tasks.detect.serving import best_boxes, in_originals

        assert self.preprocessing
        best = best_boxes(output, MIN_SCORE, NMS_IOU, MAX_DETECTIONS)
        boxes, classes, scores = in_originals(*best, sizes, self.preprocessing)
        found = scores > 0
        confident = found & (scores >= tf.gather(self.thresholds.astype(np.float32), classes))
        return {
            "boxes": boxes,
            "labels": tf.where(found, tf.gather(list(self.class_names), classes), ""),
            "scores": scores,
            "count": tf.reduce_sum(tf.cast(found, tf.int32), 1),
            "confident": tf.reduce_sum(tf.cast(confident, tf.int32), 1),
        }

    @classmethod
    def served_prediction(cls, row: Mapping[str, Any], top: int) -> Prediction:
        """The classes share one threshold, so the confident boxes are the first."""
        boxes, labels, scores = (row[key][: row["confident"]] for key in ("boxes", "labels", "scores"))
        return {"boxes": np.round(boxes, 2).tolist(), "labels": labels, "scores": scores}

    def served_answer(self, row: Mapping[str, Any], sent: tuple[int, int], original: tuple[int, int]) -> Boxes:
        boxes, labels, scores = (row[key][: row["count"]] for key in ("boxes", "labels", "scores"))
        numbers = {name: number for number, name in enumerate(self.class_names)}
        classes = [numbers[label.decode() if isinstance(label, bytes) else label] for label in labels]
        return replace(Boxes.from_pixels(boxes, classes, sent, scores=scores), size=original)

    def matches(self, row: Mapping[str, Any], output: np.ndarray, size: tuple[int, int]) -> bool:
        served = self.served_answer(row, size, size)
        ours, theirs = (
            np.column_stack([each.corners, each.classes, each.scores]) for each in (self.answer(output, size), served)
        )
        same = (np.abs(ours[:, None] - theirs) < 1e-3).all(2)
        # Rounding decides where an overlap or a score is right at its limit.
        unmatched = (~same.any(0)).sum() + (~same.any(1)).sum()
        return unmatched <= 0.05 * sum(same.shape) and row["confident"] == len(self.confident(served).classes)

    def agreement(self, found: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
        """The share of both sides' confident boxes that have a match on the other side, at IoU 0.5."""
        from keras_resnet.models.heads import CLASSES

        assert self.preprocessing
        size = self.preprocessing.shape[:2]
        ours, theirs = ([self.confident(self.answer(row, size)) for row in rows] for rows in (found, exact))
        scored = self._scored(self.collect(ours), self.collect(theirs))
        outcomes = np.concatenate([scored.matches(index)[0] for index in range(len(ours))])
        # COCO ignores a class's boxes past its hundredth, so those are left out on both sides.
        boxes = len(outcomes) + sum(len(each.classes) for each in theirs) - 2 * (outcomes < 0).sum()
        share = 2 * (outcomes > 0).sum() / boxes if boxes else 1
        return float(share), float(np.abs(found[..., CLASSES] - exact[..., CLASSES]).max())

    # Reports

    def report_values(self, answers: np.ndarray, targets: np.ndarray, split: "Split") -> dict[str, Any]:
        from keras_resnet.tasks.detect.report import report_values

        return report_values(self, answers, targets, split)
