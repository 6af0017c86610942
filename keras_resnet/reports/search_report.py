"""The page that shows what a search found."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from keras_resnet.config.stored import RunRecord
from keras_resnet.reports.charts import History, Panel, chart, series, style
from keras_resnet.reports.page import write_page

Row = Mapping[str, Any]


def pareto_front(rows: Sequence[Row], key: str) -> list[Row]:
    """The trials that score higher than every faster one, fastest first."""
    front: list[Row] = []
    for row in sorted(rows, key=lambda row: (row["latency_ms"], -row[key])):
        if not front or row[key] > front[-1][key]:
            front.append(row)
    return front


def write_search_report(
    path: Path, result: Row, histories: Mapping[str, History], winner: RunRecord, task: Any
) -> None:
    key, title = f"val_{task.metric}", f"validation {task.metric_title}, %"
    scored = [row for row in result["trials"] if row[key] is not None]
    cells: dict[tuple[Any, Any], Row] = {}
    for row in sorted(result["trials"], key=lambda row: (row.get("percent_trained", 0), row[key] or 0)):
        cells[row.get("depth", winner.settings.architecture.depth), row["shortcut"]] = row
    furthest = [row for row in scored if row["percent_trained"] == result["best"]["percent_trained"]]
    panels = [
        Panel("epoch", label, {name: series(history, column, factor) for name, history in histories.items() if history})
        for label, column, factor in (("training loss", "loss", 1), (title, f"val_{task.history_column}", 100))
    ]
    write_page(
        path,
        "search.html",
        result=result,
        task=task,
        key=key,
        winner=winner,
        cells=cells,
        depths=sorted({depth for depth, _ in cells}),
        shortcuts=sorted({shortcut for _, shortcut in cells}),
        lowest=min(row[key] for row in furthest),
        highest=max(row[key] for row in furthest),
        trade_off=_trade_off(scored, pareto_front(furthest, key), key, title),
        curves=chart(panels),
    )


def _trade_off(rows: Sequence[Row], front: Sequence[Row], key: str, title: str) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        x, y = row["latency_ms"], 100 * row[key]
        colour = "C0" if row["status"] == "completed" else "0.65"
        low, high = row[f"{key}_interval"]
        axes.vlines(x, 100 * low, 100 * high, colour, alpha=0.35)
        axes.plot(x, y, "o", color=colour)
        axes.annotate(row["name"], (x, y), xytext=(4, 4), textcoords="offset points", fontsize=8)
    x, y = [row["latency_ms"] for row in front], [100 * row[key] for row in front]
    axes.step(x, y, "o-C1", where="post", fillstyle="none", markersize=10, label="Pareto front")
    axes.legend(frameon=False, loc="lower right")
    style(axes, Panel("serving latency, ms per image", title))
    return figure
