"""COCO's scores of predicted boxes, from pycocotools."""

import contextlib
import copy
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_resnet.data.targets import CROWD, PLAIN, Boxes
from keras_resnet.runtime.private import take_as_evaluated

COCO_DETECTIONS = 100


class Scored:
    """`precision` has an axis for the IoUs from 0.5 to 0.95, the recalls and the classes. It is -1 without boxes."""

    def __init__(self, predicted: Sequence[Boxes], truth: Sequence[Boxes], classes: int) -> None:
        from pycocotools.cocoeval import COCOeval

        self.predicted, self.truth, self.classes = predicted, truth, classes
        sizes = [each.size for each in truth]
        # pycocotools prints each of its steps.
        with contextlib.redirect_stdout(io.StringIO()):
            self._coco = COCOeval(_as_coco(truth, sizes, classes), _as_coco(predicted, sizes, classes), "bbox")
            params = self._coco.params
            params.areaRng, params.areaRngLbl, params.maxDets = [[0, np.inf]], ["all"], [COCO_DETECTIONS]
            self._coco.evaluate()
        self.precision = self.precision_on(range(len(truth)))

    def precision_on(self, images: Sequence[int]) -> np.ndarray:
        """On these images, which may repeat."""
        coco, count = copy.copy(self._coco), len(self.truth)
        coco.evalImgs = [self._coco.evalImgs[label * count + n] for label in range(self.classes) for n in images]
        coco.params = copy.copy(coco.params)
        coco.params.imgIds = list(range(len(images)))
        take_as_evaluated(coco)
        with contextlib.redirect_stdout(io.StringIO()):
            coco.accumulate()
        return coco.eval["precision"][..., 0, 0]

    def average_precisions(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        """Each class's, under each row of image counts, over all IoUs and at 0.5. NaN where it has no boxes."""
        images = np.arange(len(self.truth))
        found = np.array([self.precision_on(np.repeat(images, row).tolist()).mean(1) for row in counts.astype(int)])
        found[found < 0] = np.nan
        return {"map": found.mean(1), "map50": found[:, 0]}

    def matches(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """At IoU 0.5: each prediction's 1 (right), 0 (false) or -1 (ignored), and each true box's finder or -1."""
        outcomes, finders = np.full(len(self.predicted[index].classes), -1), np.full(len(self.truth[index].classes), -1)
        for result in filter(None, self._coco.evalImgs[index :: len(self.truth)]):
            found = [self._coco.cocoDt.anns[number]["row"] for number in result["dtIds"]]
            outcomes[found] = np.where(result["dtIgnore"][0], -1, result["dtMatches"][0] > 0)
            for number, finder in zip(result["gtIds"], result["gtMatches"][0], strict=True):
                if finder:
                    finders[self._coco.cocoGt.anns[number]["row"]] = self._coco.cocoDt.anns[int(finder)]["row"]
        return outcomes, finders


def mean_of(precision: np.ndarray) -> float:
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else 0.0


def _as_coco(images: Sequence[Boxes], sizes: Sequence[tuple[int, int]], classes: int) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for image, (boxes, size) in enumerate(zip(images, sizes, strict=True)):
        corners = (boxes.corners * np.tile(size[::-1], 2)).tolist()
        rows = zip(corners, boxes.classes.tolist(), boxes.marks.tolist(), boxes.scores.tolist(), strict=True)
        for row, ((left, top, right, bottom), label, mark, score) in enumerate(rows):
            box = {"bbox": [left, top, right - left, bottom - top], "category_id": label, "score": score, "row": row}
            # An area out of range is how pycocotools ignores a box without making it a crowd.
            flags = {"iscrowd": int(mark == CROWD), "area": 1 if mark == PLAIN else -1}
            annotations.append({"id": len(annotations) + 1, "image_id": image, **box, **flags})
    coco = COCO()
    listed = {"images": range(len(images)), "categories": range(classes)}
    coco.dataset = {key: [{"id": n} for n in numbers] for key, numbers in listed.items()} | {"annotations": annotations}
    coco.createIndex()
    return coco
