"""A search's folder, and its table of trials. The files are the only state, so any process can be killed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from keras_resnet.config.search import HALVING_ROUNDS, Cost, Outcome, SearchRecord, SearchSettings, TrialResult
from keras_resnet.runs import SEARCH_FILE
from keras_resnet.search.space import TRIALS, Point
from keras_resnet.tasks import Task
from keras_resnet.tasks.metrics import Metric, wilson_interval

RESULTS, COSTS = "outcomes", "costs"
Kind = TypeVar("Kind", bound=Outcome)
# A point's line in the table of trials, as `tune --json` prints it.
Row = dict[str, Any]


class TrialSpec(NamedTuple):
    """Train one point, on one of its seeds, up to a percentage of its schedule."""

    point: str
    repeat: int = 0
    percent: int = 100

    @property
    def run(self) -> str:
        return f"{self.point}-repeat{self.repeat}" if self.repeat else self.point

    @property
    def id(self) -> str:
        return f"{self.point}_{self.repeat}_{self.percent}"

    @classmethod
    def parse(cls, text: str) -> "TrialSpec":
        point, repeat, percent = text.rsplit("_", 2)
        return cls(point, int(repeat), int(percent))


@dataclass
class SearchStore:
    folder: Path
    settings: SearchSettings
    task: type[Task]
    # The score that ranks.
    metric: Metric
    _cache: dict[Path, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """That score's name in a row, such as "val_top1"."""
        return f"val_{self.metric.key}"

    def read(self) -> SearchRecord:
        return SearchRecord.read(self.folder / SEARCH_FILE)

    def write(self, record: SearchRecord) -> None:
        record.write(self.folder / SEARCH_FILE)

    def run_folder(self, run: str) -> Path:
        """A point's name is also that of its first seed's run."""
        return self.folder / TRIALS / run

    def claim_folder(self, spec: TrialSpec) -> Path:
        """A worker holds this folder's lock while it has the trial, and the system frees it if the worker dies."""
        return self.folder / ".claims" / spec.run

    def result_file(self, spec: TrialSpec) -> Path:
        return self.folder / RESULTS / f"{spec.id}.json"

    def result(self, spec: TrialSpec) -> TrialResult | None:
        return self._read(TrialResult, self.result_file(spec))

    def cost_file(self, point: Point) -> Path:
        return self.folder / COSTS / f"{point.network}.json"

    def cost(self, point: Point) -> Cost | None:
        return self._read(Cost, self.cost_file(point))

    def forget_transient_failures(self) -> None:
        for kind, name in (TrialResult, RESULTS), (Cost, COSTS):
            for path in (self.folder / name).glob("[!.]*.json"):
                if kind.read(path).transient:
                    path.unlink()

    def _read(self, kind: type[Kind], path: Path) -> Kind | None:
        if path in self._cache or not path.exists():
            return self._cache.get(path)
        found = kind.read(path)
        # A chief that starts again deletes these, while its workers live on.
        if not found.transient:
            self._cache[path] = found
        return found

    def ruled_out(self, point: Point) -> str | None:
        """Why the point's network is not to be trained."""
        cost, settings = self.cost(point) or Cost(), self.settings
        if settings.max_params and (cost.parameters or 0) > settings.max_params:
            return f"{cost.parameters:,} parameters are over --max-params"
        if settings.max_latency_ms and (cost.latency_ms or 0) > settings.max_latency_ms:
            return f"{cost.latency_ms:.2f} ms is over --max-latency-ms"
        return cost.failure

    def furthest_results(self, name: str) -> tuple[int, list[TrialResult]]:
        """How far a point got, in percent, and its results there, one per seed."""
        for percent, _ in reversed(HALVING_ROUNDS):
            found = (self.result(TrialSpec(name, repeat, percent)) for repeat in range(self.settings.repeats))
            if results := [result for result in found if result]:
                return percent, results
        return 0, []

    def row(self, point: Point) -> Row:
        cost, (percent, results) = self.cost(point), self.furthest_results(point.name)
        row: Row = {"name": point.name, **point.values, "pretrained": point.pretrained, self.key: None}
        row |= cost.model_dump(include={"parameters", "multiply_adds", "latency_ms"}) if cost else {}
        if failure := next((each.failure for each in (cost, *results) if each and each.failure), None):
            return row | {"status": "failed", "cause": failure}
        if reason := self.ruled_out(point):
            return row | {"status": "ruled_out", "cause": reason}
        if not results:
            return row | {"status": "out_of_time" if self.run_folder(point.name).exists() else "not_tried"}
        for name, first in results[0].scores.items():
            by_seed = [each.scores.get(name, first) for each in results]
            row[f"val_{name}"] = first if isinstance(first, str | int | None) else np.mean(by_seed, 0).tolist()
        intervals = [each.val_interval or wilson_interval(each.val_score, len(each.hits)) for each in results]
        losses = [each.val_loss for each in results if each.val_loss is not None]
        return row | {
            "status": "completed" if percent == 100 else "stopped",
            "percent_trained": percent,
            self.key: float(np.mean([each.val_score for each in results])),
            f"{self.key}_interval": np.mean(intervals, 0).tolist(),
            f"{self.key}_by_seed": [each.val_score for each in results],
            "val_images": min(max(each.resampled, default=len(each.hits)) for each in results),
            "out_of_fold": all(each.out_of_fold for each in results),
            "val_loss": float(np.mean(losses)) if losses else None,
            "steps": sum(each.steps for each in results),
            "train_seconds": round(sum(each.train_seconds for each in results), 2),
        }

    def order(self, score: float, loss: float | None) -> tuple[float, float]:
        """Sorts the best first. The lower loss breaks a tie."""
        return -self.metric.sign * score, loss or 0

    def ranked(self, rows: Iterable[Row]) -> list[Row]:
        """Those with a score. Trials that trained longer, then those with more seeds, rank first, as more reliable."""

        def place(row: Row) -> tuple[float, ...]:
            seeds = len(row[f"{self.key}_by_seed"])
            return -row["percent_trained"], -seeds, *self.order(row[self.key], row["val_loss"])

        return sorted((row for row in rows if row[self.key] is not None), key=place)
