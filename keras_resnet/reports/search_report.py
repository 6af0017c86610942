"""The page that shows what a search found."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from keras_resnet.config.stored import RunRecord
from keras_resnet.reports.charts import History, Panel, chart, series, style
from keras_resnet.reports.page import write_page

Row = Mapping[str, Any]


# How a trial stands to the winner, and its look on the chart.
MARKERS: dict[str, dict[str, Any]] = {
    "winner": {"marker": "*", "color": "C3", "markersize": 16},
    "can't be told from the winner": {"marker": "o", "color": "C0", "markersize": 8},
    "worse, by a paired test": {"marker": "X", "color": "0.3", "markersize": 8},
    "stopped early": {"marker": "o", "color": "0.7", "markersize": 6},
}


@dataclass(frozen=True)
class Score:
    title: str
    value: float
    remark: str = ""
    interval: Sequence[float] | None = None


def winners_scores(best: Row, task: Any, metric: str) -> list[Score]:
    """The scores that had no part in the choice come first. The one that was picked is marked."""
    scores, count = [], best.get("picked_from")
    for key in sorted(task.metrics, key=lambda key: key != metric):
        if (test := best.get(f"test_{key}")) is not None:
            remark = "scored once, after the choice"
            scores.append(Score(f"Test {task.metrics[key]}", test, remark, best.get(f"test_{key}_interval")))
    if (corrected := best.get(f"corrected_{metric.replace('top1', 'accuracy')}")) is not None:
        kind = "Out-of-fold" if best.get("out_of_fold") else "Validation"
        scores.append(Score(f"{kind} {task.metrics[metric]}", corrected, "corrected for the choice"))
    remark = "" if count == 1 else f"picked as the best{f' of {count}' if count else ''}, so optimistic"
    return [*scores, Score("Ranking score", best[f"val_{metric}"], remark, best[f"val_{metric}_interval"])]


def winners_baseline(best: Row, task: Any) -> str | None:
    """On the test split, or else on the validation images."""
    prefix = "val_" if best.get(f"test_{task.metric}") is None else "test_"
    return task.baseline({key.removeprefix(prefix): best[key] for key in best if key.startswith(prefix)}, "the winner")


def against_winner(row: Row) -> str | None:
    """The verdict, with the images that only this trial and only the winner get right, or else the difference."""
    if not (test := row.get("against_winner")):
        return None
    verdict = "tied" if test["tied"] else "worse"
    if "only_this_right" in test:
        return f"{verdict}, {test['only_this_right']} to {test['only_winner_right']}"
    return f"{verdict}, {100 * test['difference']:+.1f} points"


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
    metric, best = result["metric"], result["best"]
    key, title = f"val_{metric}", f"validation {task.metrics[metric]}, %"
    scored = [row for row in result["trials"] if row[key] is not None]
    cells: dict[tuple[Any, Any], Row] = {}
    for row in sorted(result["trials"], key=lambda row: (row.get("percent_trained", 0), row[key] or 0)):
        cells[row.get("depth", winner.settings.architecture.depth), row["shortcut"]] = row
    furthest = [row for row in scored if row["percent_trained"] == result["best"]["percent_trained"]]
    panels = [
        Panel("epoch", label, {name: series(history, column, factor) for name, history in histories.items() if history})
        for label, column, factor in (
            ("training loss", "loss", 1),
            (f"validation {task.metrics[task.metric]}, %", f"val_{task.metrics[task.metric].column}", 100),
        )
    ]
    write_page(
        path,
        "search.html",
        result=result,
        task=task,
        key=key,
        winner=winner,
        winners_report=f"{Path(best['run']).name}/report.html",
        scores=winners_scores(best, task, metric),
        baseline=winners_baseline(best, task),
        metric_title=task.metrics[metric],
        against_winner=against_winner,
        cells=cells,
        depths=sorted({depth for depth, _ in cells}),
        shortcuts=sorted({shortcut for _, shortcut in cells}),
        lowest=min(row[key] for row in furthest),
        highest=max(row[key] for row in furthest),
        trade_off=trade_off(scored, pareto_front(furthest, key), best, key, title),
        # A head alone is fitted in one step.
        curves=chart(panels) if any(len(history) > 1 for history in histories.values()) else None,
    )


def trade_off(rows: Sequence[Row], front: Sequence[Row], best: Row, key: str, title: str) -> Figure:
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    axes = figure.subplots()
    x, y = [row["latency_ms"] for row in front], [100 * row[key] for row in front]
    axes.step(x, y, "-C1", where="post", label="Pareto front")
    for standing, look in MARKERS.items():
        if group := [row for row in rows if _standing(row, best) == standing]:
            x, y = [row["latency_ms"] for row in group], [100 * row[key] for row in group]
            low, high = ([100 * row[f"{key}_interval"][end] for row in group] for end in (0, 1))
            axes.vlines(x, low, high, look["color"], alpha=0.3)
            axes.plot(x, y, linestyle="", label=standing, **look)
    # Neighbours in latency take turns above and below, so that their names don't collide.
    for number, row in enumerate(sorted(rows, key=lambda row: row["latency_ms"])):
        place, offset = (row["latency_ms"], 100 * row[key]), (7, -13 if number % 2 else 7)
        axes.annotate(row["name"], place, xytext=offset, textcoords="offset points", fontsize=8)
    axes.margins(x=0.12)
    axes.set_title(textwrap.fill(best["reason"], 115), loc="left", fontsize=9)
    figure.legend(frameon=False, loc="outside lower center", ncols=5, fontsize=9)
    if all(row["out_of_fold"] for row in rows):
        title = title.replace("validation", "out-of-fold")
    style(axes, Panel("serving latency, ms per image", title))
    return figure


def _standing(row: Row, best: Row) -> str:
    winner, tied, worse, stopped = MARKERS
    if test := row.get("against_winner"):
        return tied if test["tied"] else worse
    return winner if row["name"] == best["name"] else stopped
