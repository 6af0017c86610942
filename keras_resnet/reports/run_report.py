"""The page that shows how good a run is."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image

from keras_resnet.config.stored import RunRecord
from keras_resnet.reports.figures import History, curves
from keras_resnet.reports.page import save_figure, write_page

MAX_MATRIX_CLASSES = 40
THUMBNAIL = 160


@dataclass(frozen=True)
class Mistake:
    name: str
    label: str
    guess: str
    confidence: float
    view: np.ndarray
    heat: np.ndarray

    @property
    def picture(self) -> Image.Image:
        image = Image.fromarray(np.repeat(self.view, 3 // self.view.shape[-1], -1))
        size = [max(1, side * THUMBNAIL // max(image.size)) for side in image.size]
        return image.resize(size, Image.Resampling.NEAREST if max(image.size) < 64 else Image.Resampling.LANCZOS)

    @property
    def overlay(self) -> Image.Image:
        picture = self.picture
        heat = np.asarray(Image.fromarray(self.heat.astype(np.float32)).resize(picture.size, Image.Resampling.BILINEAR))
        return Image.blend(picture, Image.fromarray(colormaps["turbo"](heat, bytes=True)[..., :3]), 0.45)


def write_run_report(
    folder: Path,
    record: RunRecord,
    history: History,
    part: str | None,
    pairs: Sequence[tuple[int, int]],
    mistakes: Sequence[Mistake],
) -> None:
    """`pairs` holds each image's true and predicted class, in the split named by `part`."""
    figure = curves(history)
    save_figure(figure, folder / "curves.png")
    confusion = Counter(pairs)
    errors = Counter(label for label, guess in pairs if label != guess)
    # With many classes, the matrix shows those with the most mistakes.
    shown = sorted(sorted(range(len(record.class_names)), key=lambda label: -errors[label])[:MAX_MATRIX_CLASSES])
    write_page(
        folder / "report.html",
        "run.html",
        record=record,
        curves=figure,
        phases=[row for row in history if "phase" in row],
        part=part,
        confusion=confusion,
        shown=shown,
        totals=Counter(label for label, _ in pairs),
        mistakes=mistakes,
        settings=json.dumps(record.settings.model_dump(mode="json") | {"versions": record.versions}, indent=2),
    )
