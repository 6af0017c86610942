"""Line charts that share one look."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

History = Sequence[Mapping[str, Any]]
# Each one's name, its prefix in the history and its colour.
SPLITS = (("training", "", "C0"), ("validation", "val_", "C1"))


@dataclass(frozen=True)
class Panel:
    x_label: str
    y_label: str
    lines: Mapping[str, tuple[Sequence[Any], Sequence[float]]] = field(default_factory=dict)
    log: bool = False
    bars: bool = False


def chart(panels: Sequence[Panel]) -> Figure:
    figure = Figure(figsize=(max(7, 5 * len(panels)), 3.9), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for number, (label, (x, y)) in enumerate(panel.lines.items()):
            if panel.bars:
                axes.bar_label(axes.bar(x, y, label=label), fmt="%.3g", fontsize=8)
            else:
                axes.plot(
                    x, y, label=label, marker="." if len(x) < 40 else "", linestyle=("-", "--", ":")[number // 10 % 3]
                )
        if panel.bars:
            axes.tick_params(axis="x", labelrotation=40, labelsize=8, labelrotation_mode="xtick")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        style(axes, panel)
        if 1 < len(panel.lines) <= 30:
            axes.legend(fontsize=8, frameon=False, ncols=1 + len(panel.lines) // 9)
    return figure


def style(axes: Axes, panel: Panel) -> None:
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label, yscale="log" if panel.log else "linear", axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def series(history: History, key: str, factor: float = 1, offset: float = 0) -> tuple[list[float], list[float]]:
    rows = [row for row in history if row.get(key) is not None]
    return [row["epoch"] for row in rows], [offset + factor * row[key] for row in rows]


def numbered(history: History) -> History:
    """The epochs as the log counts them. A head that was fitted before them, in no step, is epoch 0."""
    first = 0 if history and history[0].get("step") == 0 else 1
    return [{**row, "epoch": epoch} for epoch, row in enumerate(history, first)]


def curves(history: History, metric: Any) -> Figure:
    """The loss and a task's `Metric`, by epoch."""
    history, columns = numbered(history), [("loss", "loss", 1)]
    # A detector has no mAP for each epoch of a user's own `fit`.
    if any(metric.column in row or f"val_{metric.column}" in row for row in history):
        columns.append((f"{metric}, %", metric.column, 100) if metric.is_share else (str(metric), metric.column, 1))
    if len(history) == 1:
        return _bars(history[0], columns)
    figure = chart([Panel("epoch", label) for label, _, _ in columns])
    head, epochs = [row for row in history if row["epoch"] == 0], [row for row in history if row["epoch"] > 0]
    discarded = [row["epoch"] for row in epochs if not row.get("kept", True)]
    for axes, (_, key, factor) in zip(figure.axes, columns, strict=True):
        for name, prefix, colour in SPLITS:
            x, y = series(epochs, prefix + key, factor)
            if x:
                axes.plot(x, y, colour, label=name, marker="." if len(x) < 40 else "")
            # No line joins the head to the epochs: they start from another head.
            for level in series(head, prefix + key, factor)[1]:
                axes.plot(0, level, colour, marker="D")
                axes.axhline(level, color=colour, linestyle=":", linewidth=1)
        if head:
            axes.xaxis.set_major_formatter(lambda epoch, _: f"{epoch:g}" if epoch else "head")
        if discarded:
            span = min(discarded) - 0.5, max(discarded) + 0.5
            # Over the lines, so that they fade.
            axes.axvspan(*span, color="0.88", alpha=0.6, linewidth=0, zorder=3)
            axes.text(sum(span) / 2, 1.01, "discarded", ha="center", va="bottom", transform=axes.get_xaxis_transform())
        if len(shown := axes.get_legend_handles_labels()[1]) > 1:
            axes.legend(fontsize=8, frameon=False)
        elif shown:
            axes.set_ylabel(f"{shown[0]} {axes.get_ylabel()}")
    return figure


def _bars(row: Mapping[str, Any], columns: Sequence[tuple[str, str, int]]) -> Figure:
    """One row of history makes no curve."""
    figure = Figure(figsize=(10, 1.5), layout="constrained")
    for axes, (label, key, factor) in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        style(axes, Panel(label, ""))
        for name, prefix, colour in reversed(SPLITS):
            if row.get(prefix + key) is not None:
                axes.bar_label(axes.barh(name, factor * row[prefix + key], color=colour), fmt="%.3g", padding=3)
        axes.margins(x=0.12)
    return figure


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
