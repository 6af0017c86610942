"""What a search found, as a table for the command line, as a page, and as a card in a notebook."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from matplotlib.figure import Figure

from keras_resnet.reports.charts import History, Panel, chart, series, style
from keras_resnet.reports.page import render, write_page

if TYPE_CHECKING:
    from keras_resnet.runs import Run
    from keras_resnet.tasks import Task
    from keras_resnet.tasks.metrics import Metric

Row = Mapping[str, Any]
# The columns after the scores, by heading: each one's key in a row, and its format.
COST_COLUMNS = {
    "parameters": ("parameters", "{:,}"),
    "multiply-adds": ("multiply_adds", "{:,}"),
    "latency ms": ("latency_ms", "{:.2f}"),
    "training s": ("train_seconds", "{:.0f}"),
    "estimated s": ("estimated_seconds", "{:.0f}"),
    "cause": ("cause", "{}"),
}
# How a trial stands to the winner, and its look on the chart.
MARKERS: dict[str, dict[str, Any]] = {
    "winner": {"marker": "*", "color": "C3", "markersize": 16},
    "can't be told from the winner": {"marker": "o", "color": "C0", "markersize": 8},
    "worse, by a paired test": {"marker": "X", "color": "0.3", "markersize": 8},
    "stopped early": {"marker": "o", "color": "0.7", "markersize": 6},
}


class Score(NamedTuple):
    title: str
    value: str
    remark: str
    interval: str | None = None


def corrected_key(metric: "Metric") -> str:
    return f"corrected_{metric.column}"


def gap(metric: "Metric", difference: float) -> str:
    return f"{100 * difference:.1f} points" if metric.is_share else metric.format(difference)


@dataclass(frozen=True)
class SearchReport:
    result: Row
    task: "type[Task]"
    # The key of the score that ranked.
    ranking: str

    @property
    def metric(self) -> "Metric":
        return self.task.metrics[self.ranking]

    @property
    def key(self) -> str:
        return f"val_{self.ranking}"

    def winners_scores(self) -> list[Score]:
        """The scores that had no part in the choice come first. The one that was picked is marked."""
        best, ranking, scores = self.result["best"], self.metric, []

        def add(title: str, metric: "Metric", key: str, remark: str) -> None:
            if best.get(key) is not None:
                interval = best.get(f"{key}_interval")
                scores.append(Score(title, metric.format(best[key]), remark, interval and metric.span(interval)))

        for metric in sorted(self.task.metrics.values(), key=lambda metric: metric != ranking):
            add(f"Test {metric}", metric, f"test_{metric.key}", "scored once, after the choice")
        kind, count = "Out-of-fold" if best.get("out_of_fold") else "Validation", best.get("picked_from")
        add(f"{kind} {ranking}", ranking, corrected_key(ranking), "corrected for the choice")
        picked = f"picked as the best{f' of {count}' if count else ''}, so optimistic"
        add("Ranking score", ranking, self.key, "" if count == 1 else picked)
        return scores

    def baseline(self, winner: "Run") -> str | None:
        return self.task.baseline(winner.metrics.get("test") or winner.metrics["val"], "the winner")

    def lines(self) -> list[str]:
        """The estimate of a dry run, why the winner won, and the notes."""
        seconds, reason = self.result.get("estimated_seconds"), (self.result["best"] or {}).get("reason")
        estimate = (
            seconds is not None and f"About {seconds / 60:.1f} minutes of training steps, plus each trial's start-up."
        )
        return [line for line in (estimate, reason, *self.result["notes"]) if line]

    def table(self, rows: Sequence[Row]) -> tuple[list[str], list[list[str | None]]]:
        """The headings and the cells. A column is shown if it says something of any trial."""
        cells = [self._cells(row) for row in rows]
        headings = [heading for heading in self._cells({}) if any(each[heading] not in (None, "no") for each in cells)]
        return headings, [[each[heading] for heading in headings] for each in cells]

    def _cells(self, row: Row) -> dict[str, str | None]:
        def cell(key: str, show: Any = str) -> str | None:
            return None if row.get(key) is None else show(row[key])

        others = [metric for metric in self.task.metrics.values() if metric != self.metric]
        return {
            "trial": cell("name"),
            "depth": cell("depth"),
            "shortcut": cell("shortcut"),
            "pretrained": cell("pretrained", lambda pretrained: "yes" if pretrained else "no"),
            "status": cell("status", lambda status: status.replace("_", " ")),
            f"val {self.metric}": cell(self.key, self.metric.format),
            "95% interval": cell(f"{self.key}_interval", self.metric.span),
            **{str(metric): cell(f"val_{metric.key}", metric.format) for metric in others},
            "images": cell("val_images"),
            "seeds": cell(f"{self.key}_by_seed", lambda scores: str(len(scores)) if scores[1:] else None),
            "against the winner": cell("against_winner", self._against_winner),
            **{heading: cell(key, form.format) for heading, (key, form) in COST_COLUMNS.items()},
        }

    def _against_winner(self, test: Row) -> str:
        """The verdict, with the images that only this trial and only the winner get right, or else the difference."""
        verdict = "tied" if test["tied"] else "worse"
        if "only_this_right" in test:
            return f"{verdict}, {test['only_this_right']} to {test['only_winner_right']}"
        return f"{verdict}, {'+' if test['difference'] >= 0 else ''}{gap(self.metric, test['difference'])}"

    def _best_first(self) -> list[Row]:
        def rank(row: Row) -> tuple[bool, int, float]:
            won = row["name"] == (self.result["best"] or {}).get("name")
            return won, row.get("percent_trained", 0), self.metric.sign * (row.get(self.key) or 0)

        return sorted(self.result["trials"], key=rank, reverse=True)

    def card(self, page: Path) -> str:
        report = page if self.result["best"] and page.is_file() else None
        return render("search_card.html", search=self, trials=self._best_first(), report=report)

    def write(self, page: Path, histories: Mapping[str, History], winner: "Run") -> None:
        # The best trial for each depth and shortcut.
        usual_depth = winner.record.settings.architecture.depth
        cells = {(row.get("depth", usual_depth), row["shortcut"]): row for row in reversed(self._best_first())}
        usual = self.task.metrics[self.task.metric]
        panels = [
            Panel("epoch", label, {name: series(rows, column, factor) for name, rows in histories.items() if rows})
            for column, (label, factor) in {"loss": ("training loss", 1), f"val_{usual.column}": _axis(usual)}.items()
        ]
        # A head alone is fitted in one step.
        curves = chart(panels) if any(len(history) > 1 for history in histories.values()) else None
        write_page(page, "search.html", search=self, winner=winner, cells=cells, curves=curves)

    def furthest(self) -> list[Row]:
        """The trials with a score that trained as far as the winner."""
        percent = self.result["best"]["percent_trained"]
        return [row for row in self.result["trials"] if row.get("percent_trained") == percent]

    def pareto_front(self) -> list[Row]:
        """Those of them that score better than every faster one, fastest first."""
        front, sign = list[Row](), self.metric.sign
        for row in sorted(self.furthest(), key=lambda row: (row["latency_ms"], -sign * row[self.key])):
            if not front or sign * row[self.key] > sign * front[-1][self.key]:
                front.append(row)
        return front

    def trade_off(self) -> Figure:
        """The ranking score against latency."""
        rows = sorted(
            (row for row in self.result["trials"] if row[self.key] is not None), key=lambda r: r["latency_ms"]
        )
        label, factor = _axis(self.metric, "out-of-fold" if all(row["out_of_fold"] for row in rows) else "validation")

        def places(group: Sequence[Row]) -> tuple[list[float], list[float]]:
            return [row["latency_ms"] for row in group], [factor * row[self.key] for row in group]

        figure = Figure(figsize=(9, 5.2), layout="constrained")
        axes = figure.subplots()
        axes.step(*places(self.pareto_front()), "-C1", where="post", label="Pareto front")
        for standing, look in MARKERS.items():
            if group := [row for row in rows if self._standing(row) == standing]:
                low, high = ([factor * row[f"{self.key}_interval"][end] for row in group] for end in (0, 1))
                axes.vlines(places(group)[0], low, high, look["color"], alpha=0.3)
                axes.plot(*places(group), linestyle="", label=standing, **look)
        # Neighbours in latency take turns above and below, so that their names don't collide.
        for number, (row, x, y) in enumerate(zip(rows, *places(rows), strict=True)):
            offset = (7, -13 if number % 2 else 7)
            axes.annotate(row["name"], (x, y), xytext=offset, textcoords="offset points", fontsize=8)
        axes.margins(x=0.12)
        axes.set_title(textwrap.fill(self.result["best"]["reason"], 115), loc="left", fontsize=9)
        figure.legend(frameon=False, loc="outside lower center", ncols=5, fontsize=9)
        style(axes, Panel("serving latency, ms per image", label))
        return figure

    def _standing(self, row: Row) -> str:
        winner, tied, worse, stopped = MARKERS
        if test := row.get("against_winner"):
            return tied if test["tied"] else worse
        return winner if row["name"] == self.result["best"]["name"] else stopped


def _axis(metric: "Metric", images: str = "validation") -> tuple[str, int]:
    """A chart's label for a score, and the factor for its values."""
    return (f"{images} {metric}, %", 100) if metric.is_share else (f"{images} {metric}", 1)
