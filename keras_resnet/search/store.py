"""A search's folder. Its files are the only state, so any process can be killed and started again."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from keras_resnet.config.search import Cost, Fallible, SearchRecord, TrialResult
from keras_resnet.errors import Busy
from keras_resnet.files import locked
from keras_resnet.runs import SEARCH_FILE
from keras_resnet.search.space import Point

RESULTS, COSTS = "outcomes", "costs"
Kind = TypeVar("Kind", bound=Fallible)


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
    _cache: dict[Path, Any] = field(default_factory=dict)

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
