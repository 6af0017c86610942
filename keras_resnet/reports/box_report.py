"""A detector's part of a report: its worst pictures, and its precision-recall curves."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from keras_resnet.reports.charts import Panel, style
from keras_resnet.reports.drawing import Outline

SIDE = 512


@dataclass(frozen=True)
class Outcome:
    name: str
    meaning: str
    colour: str
    dashed: bool = False

    def outline(self, corners: np.ndarray, caption: str = "") -> Outline:
        return Outline(corners.tolist(), self.colour, caption, self.dashed)


FOUND = Outcome("found", "a prediction that overlaps a true box of its class", "#009e73")
MISSED = Outcome("missed", "a true box that no prediction found", "#f0e442", dashed=True)
FALSE = Outcome("false", "a prediction with no true box of its own", "#d55e00")
IGNORED = Outcome("not scored", "a crowd, or a box marked as difficult", "#999999", dashed=True)
LEGEND = (FOUND, MISSED, FALSE, IGNORED)


@dataclass(frozen=True)
class Judged:
    """A picture with its boxes drawn."""

    name: str
    picture: Image.Image
    found: int
    missed: int
    false: int


def precision_recall(curves: Mapping[str, np.ndarray], titles: tuple[str, ...]) -> Figure:
    """A panel for each title. Each class has a row for each, with its precision at evenly spaced recalls."""
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    for row, (axes, title) in enumerate(zip(figure.subplots(1, len(titles)), titles, strict=True)):
        lines = [axes.plot(np.linspace(0, 100, each.shape[1]), 100 * each[row])[0] for each in curves.values()]
        style(axes, Panel("recall, %", "precision, %"))
        axes.set(xlim=(0, 101), ylim=(0, 103), title=title)
    names = [name if len(name) <= 28 else f"{name[:27]}…" for name in curves]
    # A name may start with an underscore, which hides it, or hold dollar signs, which make a formula of it.
    legend = figure.legend(lines, [f" {name}" for name in names], loc="outside right upper", fontsize=8, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
