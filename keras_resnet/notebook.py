# SHIM: delete once search/ has its card.
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_resnet.reports.page import render
from keras_resnet.reports.search_report import against_winner, winners_scores
from keras_resnet.tasks import scoring_of


def search_card(folder: Path, result: Mapping[str, Any]) -> str:
    (task, metric), best = scoring_of(result), result["best"]
    key = f"val_{metric}"

    def rank(row: Mapping[str, Any]) -> tuple[bool, int, float]:
        return bool(best) and row["name"] == best["name"], row.get("percent_trained") or 0, row.get(key) or 0

    return render(
        "search_card.html",
        result=result,
        task=task,
        key=key,
        metric_title=task.metrics[metric],
        trials=sorted(result["trials"], key=rank, reverse=True),
        scores=winners_scores(best, task, metric) if best else [],
        against_winner=against_winner,
        report=_report(folder) if best else None,
    )


def _report(folder: Path) -> Path | None:
    return path if (path := folder / "report.html").is_file() else None
