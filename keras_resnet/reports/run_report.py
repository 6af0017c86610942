"""The page that shows how good a run is."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image

from keras_resnet.config.stored import RunRecord
from keras_resnet.left_out import by_cause
from keras_resnet.reports.charts import History, curves, numbered
from keras_resnet.reports.page import save_figure, write_page
from keras_resnet.runs import CURVES_FILE

THUMBNAIL = 160


@dataclass(frozen=True)
class Picture:
    """An image as the network saw it, with its Grad-CAM heat map if it is to have an overlay."""

    name: str
    view: np.ndarray
    heat: np.ndarray | None = None

    @property
    def thumbnail(self) -> Image.Image:
        image = Image.fromarray(np.repeat(self.view, 3 // self.view.shape[-1], -1))
        size = [max(1, side * THUMBNAIL // max(image.size)) for side in image.size]
        return image.resize(size, Image.Resampling.NEAREST if max(image.size) < 64 else Image.Resampling.LANCZOS)

    @property
    def overlay(self) -> Image.Image:
        assert self.heat is not None
        picture = self.thumbnail
        heat = np.asarray(Image.fromarray(self.heat.astype(np.float32)).resize(picture.size, Image.Resampling.BILINEAR))
        return with_heat(picture, heat)


def with_heat(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """`heat` runs from 0 to 1, and has the picture's size."""
    return Image.blend(picture, Image.fromarray(colormaps["turbo"](heat, bytes=True)[..., :3]), 0.45)


def write_review_page(path: Path, suspects: list[tuple[Any, Picture]], result: dict[str, Any]) -> None:
    write_page(path, "review.html", suspects=suspects, result=result)


def weakest_first(classes: list[dict[str, Any]], task: Any) -> list[dict[str, Any]]:
    """Each class's scores. Of equals, the class with more images comes first, and one with none comes last."""
    return sorted(classes, key=lambda row: (not row["count"], row[task.class_metric] or 0, -row["count"]))


def write_run_report(folder: Path, record: RunRecord, history: History, *, task: Any, **values: Any) -> None:
    """`values` are for the templates: the scored `part`, its `mistakes`, and whatever the task's own template needs."""
    figure = curves(history, task.metrics[task.metric].column, task.metrics[task.metric].title)
    save_figure(figure, folder / CURVES_FILE)
    # In a user's own `fit`, the plan describes only the data.
    settings = values.get("own_fit") or record.settings.model_dump(mode="json")
    write_page(
        folder / "report.html",
        "run.html",
        record=record,
        task=task,
        curves=figure,
        history=numbered(history),
        left_out=by_cause(record.data.left_out),
        weakest_first=weakest_first,
        phases=[row for row in history if "phase" in row],
        settings=json.dumps(settings | {"versions": record.versions}, indent=2),
        **values,
    )
