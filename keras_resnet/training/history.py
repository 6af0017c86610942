"""Each epoch's figures, as a line of progress, CSV and TensorBoard events."""

import csv
import io
import shutil
from pathlib import Path
from typing import Any

from keras_resnet.console import note
from keras_resnet.files import write_text

Row = dict[str, Any]
FIGURES = ("loss", "accuracy", "val_loss", "val_accuracy", "learning_rate")


def read_history(folder: Path) -> list[dict[str, float]]:
    path = folder / "history.csv"
    rows = csv.DictReader(path.read_text(encoding="utf-8").splitlines() if path.exists() else [])
    return [{key: float(row[key]) for key in ("epoch", *FIGURES) if row[key]} for row in rows]


class HistoryLog:
    """Starts empty on every resume, and is filled again from the checkpoints: no epoch is lost or doubled."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.rows: list[Row] = []
        self.events: Any = None
        if folder:
            from tensorboard.summary import Writer

            shutil.rmtree(folder / "logs", ignore_errors=True)
            self.events = Writer(str(folder / "logs"))

    def add(self, row: Row, label: str | None = None) -> None:
        row = {"epoch": len(self.rows) + 1, **row}
        self.rows.append(row)
        if self.folder is None:
            return
        if label:
            note(f"{label}: " + ", ".join(f"{key} {row[key]:.4f}" for key in FIGURES[:4] if key in row))
        text = io.StringIO()
        writer = csv.DictWriter(text, ("epoch", "step", *FIGURES, "seconds", "phase"), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(self.rows)
        write_text(self.folder / "history.csv", text.getvalue())
        for key in row.keys() & FIGURES:
            self.events.add_scalar(key, row[key], row["epoch"])
        self.events.flush()

    def close(self) -> None:
        if self.events:
            self.events.close()
