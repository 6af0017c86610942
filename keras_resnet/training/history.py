"""Each epoch's figures, as a line of progress, CSV and TensorBoard events."""

import csv
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from keras_resnet.console import note
from keras_resnet.files import remove_own, write_csv

Row = dict[str, Any]
FIGURES = ("loss", "accuracy", "val_loss", "val_accuracy", "learning_rate")
COLUMNS = ("epoch", "step", *FIGURES, "seconds", "phase")
HISTORY_FILE = "history.csv"


def read_history(folder: Path) -> list[dict[str, float]]:
    path = folder / HISTORY_FILE
    rows = csv.DictReader(path.read_text(encoding="utf-8").splitlines() if path.exists() else [])
    return [{key: float(row[key]) for key in ("epoch", *FIGURES) if row[key]} for row in rows]


class HistoryLog:
    """Starts empty on every resume, and is filled again from the checkpoints: no epoch is lost or doubled."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.rows: list[Row] = []
        if folder:
            remove_own(folder / "logs", r"events\.out\.tfevents\.\d+")
            (folder / "logs").mkdir(exist_ok=True)
            self.events = folder / "logs" / f"events.out.tfevents.{int(time.time())}"
            self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, row: Row, label: str | None = None) -> None:
        row = {"epoch": len(self.rows) + 1, **row}
        self.rows.append(row)
        if self.folder is None:
            return
        if label:
            note(f"{label}: " + ", ".join(f"{key} {row[key]:.4f}" for key in FIGURES[:4] if key in row))
        write_csv(self.folder / HISTORY_FILE, COLUMNS, (map(each.get, COLUMNS) for each in self.rows))
        values = [{"tag": key, "simple_value": row[key]} for key in FIGURES if key in row]
        self._append(Event(wall_time=time.time(), step=row["epoch"], summary={"value": values}))

    def _append(self, event: Any) -> None:
        # TensorBoard's own writer works on a thread, where a full disk would go unreported.
        with self.events.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
