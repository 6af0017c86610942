"""How much gradient the paths of each length carry, after Veit et al. 2016."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.config.study import ModelStudySettings
from keras_resnet.console import progress
from keras_resnet.errors import UserError
from keras_resnet.reports.charts import Panel
from keras_resnet.studies.folder import study_folder
from keras_resnet.studies.inputs import StudyInputs, spread_counts
from keras_resnet.studies.instruments import GatedModel


def paths(inputs: StudyInputs, folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    architecture = inputs.weights.record.architecture
    if architecture.shortcut == "none" or architecture.merge != "add":
        raise UserError(f"{inputs.weights.source} adds no shortcuts, so it has one path. Use a residual net.")
    gated, rng = (
        GatedModel(inputs.task.model_with(inputs.weights), architecture, inputs.task),
        np.random.default_rng(settings.seed),
    )
    places, batch = list(gated.gates), inputs.gradient_batch

    def mean_norm(draws: list[np.ndarray]) -> float:
        norms = [np.linalg.norm(gated.path_gradient([places[i] for i in draw], *batch).astype(float)) for draw in draws]
        return float(np.mean(norms))

    with study_folder(folder, "paths", inputs.identity() | dict(settings)) as store:
        rows: list[dict[str, Any]] = []
        lengths = range(len(places) + 1) if len(places) <= 60 else spread_counts(0, len(places))
        with progress("Path lengths", len(lengths), "length") as bar:
            for length in lengths:
                count = math.comb(len(places), length)
                draws = [rng.permutation(len(places))[:length] for _ in range(min(count, settings.samples))]
                norm = store.cached(str(length), partial(mean_norm, draws))
                rows.append({"length": length, "paths": float(count), "gradient": norm, "total_gradient": count * norm})
                bar.update()
        titles = {"paths": "number of paths", "gradient": "gradient norm per path", "total_gradient": "their product"}
        panels = [
            Panel(
                "path length, in branches", title, {"": (list(lengths), [row[key] for row in rows])}, key == "gradient"
            )
            for key, title in titles.items()
        ]
        return store.write_report(rows, panels, "Veit et al. found that nearly all gradient comes from short paths.")
