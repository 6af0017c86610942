"""Each epoch's metrics, as a line of progress, CSV and TensorBoard events."""

import csv
import time
from pathlib import Path
from typing import Any

from keras_resnet.console import note
from keras_resnet.files import remove_own, write_csv
from keras_resnet.runtime.private import write_event

Row = dict[str, Any]
# A task's own metrics follow these.
COLUMNS = ("epoch", "step", "loss", "accuracy", "val_loss", "val_accuracy", "learning_rate", "seconds", "phase")
NOT_METRICS = {"step", "seconds", "phase", "kept"}
HISTORY_FILE = "history.csv"


def in_words(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name != "learning_rate")


def read_history(folder: Path) -> list[dict[str, float]]:
    path = folder / HISTORY_FILE
    rows = csv.DictReader(path.read_text(encoding="utf-8").splitlines() if path.exists() else [])
    return [{key: float(value) for key, value in row.items() if value and key not in NOT_METRICS} for row in rows]


class HistoryLog:
    """Starts empty on every resume, and is filled again from the checkpoints: no epoch is lost or doubled."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, nothing is written or printed."""
        self.folder = folder
        self.rows: list[Row] = []
        if folder:
            remove_own(folder / "logs", r"events\.out\.tfevents\.\d+")
            (folder / "logs").mkdir(exist_ok=True)
            self.events = folder / "logs" / f"events.out.tfevents.{int(time.time())}"
            self._write_event(file_version="brain.Event:2")

    def add(self, row: Row, label: str | None = None) -> None:
        row = {"epoch": len(self.rows) + 1, **row}
        self.rows.append(row)
        if self.folder is None:
            return
        metrics = {key: value for key, value in row.items() if key not in {*NOT_METRICS, "epoch"}}
        if label:
            note(f"{label}: {in_words(metrics)}")
        self._write_csv()
        values = [{"tag": key, "simple_value": value} for key, value in metrics.items()]
        self._write_event(step=row["epoch"], summary={"value": values})

    def mark(self, first_row: int, **values: Any) -> None:
        """Add what is known only afterwards to the rows from `first_row` on."""
        for row in self.rows[first_row:]:
            row |= values
        self._write_csv()

    def _write_csv(self) -> None:
        if self.folder:
            columns = list(dict.fromkeys([*COLUMNS, *(key for row in self.rows for key in row if key != "kept")]))
            write_csv(self.folder / HISTORY_FILE, columns, (map(row.get, columns) for row in self.rows))

    def _write_event(self, **fields: Any) -> None:
        with self.events.open("ab") as file:
            write_event(file, wall_time=time.time(), **fields)
