"""Line charts that share one look."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

History = Sequence[Mapping[str, Any]]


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


def curves(history: History, metric: str, title: str) -> Figure:
    def panel(label: str, key: str, factor: float) -> Panel:
        lines = {"training": series(history, key, factor), "validation": series(history, f"val_{key}", factor)}
        return Panel("epoch", label, {name: line for name, line in lines.items() if line[0]})

    return chart([panel("loss", "loss", 1), panel(f"{title}, %", metric, 100)])
