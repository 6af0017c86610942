"""A search's folder. Its files are the only state, so any process can be killed and started again."""

from dataclasses import dataclass, field
from pathlib import Path

from keras_resnet.config.search import Cost, SearchRecord, TrialResult
from keras_resnet.errors import Busy
from keras_resnet.files import locked
from keras_resnet.runs import SEARCH_FILE
from keras_resnet.search.space import Point


@dataclass(frozen=True)
class TrialSpec:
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
    _results: dict[TrialSpec, TrialResult] = field(default_factory=dict)
    _costs: dict[str, Cost] = field(default_factory=dict)

    def read(self) -> SearchRecord:
        return SearchRecord.read(self.folder / SEARCH_FILE)

    def write(self, record: SearchRecord) -> None:
        record.write(self.folder / SEARCH_FILE)

    def run_folder(self, spec: TrialSpec) -> Path:
        return self.folder / "trials" / spec.run

    def claim_folder(self, spec: TrialSpec) -> Path:
        """A worker holds this folder's lock while it has the trial, and the system frees it if the worker dies."""
        return self.folder / ".claims" / spec.run

    def is_claimed(self, spec: TrialSpec) -> bool:
        if not self.claim_folder(spec).exists():
            return False
        try:
            with locked(self.claim_folder(spec)):
                return False
        except Busy:
            return True

    def result_file(self, spec: TrialSpec) -> Path:
        """Where the trial's `TrialResult` is stored."""
        return self.folder / "outcomes" / f"{spec.id}.json"

    def result(self, spec: TrialSpec) -> TrialResult | None:
        if spec not in self._results and self.result_file(spec).exists():
            self._results[spec] = TrialResult.read(self.result_file(spec))
        return self._results.get(spec)

    def cost_file(self, point: Point) -> Path:
        return self.folder / "costs" / f"{point.network}.json"

    def cost(self, point: Point) -> Cost | None:
        if point.network not in self._costs and self.cost_file(point).exists():
            self._costs[point.network] = Cost.read(self.cost_file(point))
        return self._costs.get(point.network)
