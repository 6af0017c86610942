"""A study's folder: what was asked, each measurement as it is made, and the final numbers and page."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_resnet.config.stored import Stored, library_versions
from keras_resnet.reports.charts import Panel, chart
from keras_resnet.reports.page import save_figure, write_page
from keras_resnet.runs import STUDY_FILE, claimed, refuse_changes

# What each published experiment found.
EXPECTED = {
    "degradation": "In the paper, depth raises a plain net's training error, and lowers a residual net's.",
    "shortcuts": "In the paper, A, B and C differ little and all beat none. In later work, scaling hurt deep nets.",
    "cost": "In the paper, even 152 layers cost fewer multiply-adds than VGG-19.",
    "responses": "In the paper, residual nets respond less than plain ones, and less with depth.",
    "lesion": "Veit et al. found that one block hardly matters unless it downsamples, and error rises smoothly.",
    "paths": "Veit et al. found that nearly all gradient comes from short paths.",
}


class StudyRecord(Stored):
    study: str
    settings: dict[str, Any]
    versions: dict[str, str]
    measurements: dict[str, Any] = {}
    rows: list[dict[str, Any]] = []


@dataclass
class StudyFolder:
    folder: Path
    record: StudyRecord

    def cached(self, key: str, measure: Callable[[], Any]) -> Any:
        """Measure, unless an earlier start of the same study already has."""
        if key not in self.record.measurements:
            self._update(measurements={**self.record.measurements, key: measure()})
        return self.record.measurements[key]

    def write_report(self, rows: Sequence[Mapping[str, Any]], panels: Sequence[Panel]) -> dict[str, Any]:
        self._update(rows=rows)
        figure, expected = chart(panels), EXPECTED[self.record.study]
        save_figure(figure, self.folder / "figure.png")
        write_page(self.folder / "report.html", "study.html", record=self.record, figure=figure, expected=expected)
        return self.record.model_dump(mode="json", include={"study", "settings", "rows"})

    def _update(self, **changes: Any) -> None:
        self.record = self.record.replace(**changes)
        self.record.write(self.folder / STUDY_FILE)


@contextmanager
def study_folder(folder: Path, study: str, settings: Mapping[str, Any]) -> Iterator[StudyFolder]:
    record = StudyRecord(study=study, settings=json.loads(json.dumps(settings)), versions=library_versions())
    with claimed(folder, STUDY_FILE):
        if (folder / STUDY_FILE).exists():
            earlier = StudyRecord.read(folder / STUDY_FILE)
            refuse_changes(folder, {"study": earlier.study, **earlier.settings}, {"study": study, **record.settings})
            record = earlier
        record.write(folder / STUDY_FILE)
        yield StudyFolder(folder, record)
