"""Each 3x3 layer's output deviation and gradient norm, as in the paper."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from keras_resnet.config.study import ModelStudySettings
from keras_resnet.console import working
from keras_resnet.reports.charts import Panel
from keras_resnet.studies.folder import study_folder
from keras_resnet.studies.inputs import StudyInputs
from keras_resnet.studies.instruments import layer_responses


def responses(studied: Sequence[StudyInputs], folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    named = {f"{n}: {each.weights.record.architecture.name}": each for n, each in enumerate(studied, 1)}
    with study_folder(folder, "responses", {name: each.identity() for name, each in named.items()}) as store:
        found = {name: store.cached(name, partial(_responses, each)) for name, each in named.items()}
        panels = [
            Panel("3x3 layer", label, {n: (range(1, len(r) + 1), [x[key] for x in r]) for n, r in found.items()}, log)
            for label, key, log in (("output deviation", "deviation", False), ("gradient norm", "gradient_norm", True))
        ]
        rows = [{"model": name, **row} for name, layers in found.items() for row in layers]
        return store.write_report(
            rows, panels, "In the paper, residual nets respond less than plain ones, and less with depth."
        )


@working("Measuring responses")
def _responses(inputs: StudyInputs) -> list[dict[str, Any]]:
    return layer_responses(inputs.task.model_with(inputs.weights), inputs.task, *inputs.gradient_batch)
