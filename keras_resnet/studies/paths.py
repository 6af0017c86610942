"""How much gradient the paths of each length carry, after Veit et al. 2016."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.config.study import ModelStudySettings
from keras_resnet.console import progress
from keras_resnet.errors import UserError
from keras_resnet.reports.figures import Panel
from keras_resnet.studies.instruments import Switchboard
from keras_resnet.studies.notebook import notebook
from keras_resnet.studies.specimen import Specimen, spread_counts


def paths(specimen: Specimen, folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    architecture = specimen.weights.architecture
    if architecture.shortcut == "none" or architecture.merge != "add":
        raise UserError(f"{specimen.weights.source} adds no shortcuts, so it has one path. Use a residual net.")
    board, rng = Switchboard(specimen.weights.model()), np.random.default_rng(settings.seed)
    places, batch = list(board.gates), specimen.gradient_batch

    def mean_norm(draws: list[np.ndarray]) -> float:
        norms = [np.linalg.norm(board.path_gradient([places[i] for i in draw], *batch).astype(float)) for draw in draws]
        return float(np.mean(norms))

    with notebook(folder, "paths", specimen.identity() | dict(settings)) as book:
        rows: list[dict[str, Any]] = []
        lengths = range(len(places) + 1) if len(places) <= 60 else spread_counts(0, len(places))
        with progress("Path lengths", len(lengths), "length") as bar:
            for length in lengths:
                count = math.comb(len(places), length)
                draws = [rng.permutation(len(places))[:length] for _ in range(min(count, settings.samples))]
                norm = book.once(str(length), partial(mean_norm, draws))
                rows.append({"length": length, "paths": float(count), "gradient": norm, "total_gradient": count * norm})
                bar.update()
        titles = {"paths": "number of paths", "gradient": "gradient norm per path", "total_gradient": "their product"}
        panels = [
            Panel(
                "path length, in branches", title, {"": (list(lengths), [row[key] for row in rows])}, key == "gradient"
            )
            for key, title in titles.items()
        ]
        return book.conclude(rows, panels, "Veit et al. found that nearly all gradient comes from short paths.")
