"""Each 3x3 layer's output deviation and gradient norm, as in the paper."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from keras_resnet.config.study import ModelStudySettings
from keras_resnet.reports.figures import Panel
from keras_resnet.studies.instruments import layer_responses
from keras_resnet.studies.notebook import notebook
from keras_resnet.studies.specimen import Specimen


def responses(specimens: Sequence[Specimen], folder: Path, settings: ModelStudySettings) -> dict[str, Any]:
    named = {f"{n}: {each.weights.architecture.name}": each for n, each in enumerate(specimens, 1)}
    with notebook(folder, "responses", {name: each.identity() for name, each in named.items()}) as book:
        found = {name: book.once(name, partial(_responses, each)) for name, each in named.items()}
        panels = [
            Panel("3x3 layer", label, {n: (range(1, len(r) + 1), [x[key] for x in r]) for n, r in found.items()}, log)
            for label, key, log in (("output deviation", "deviation", False), ("gradient norm", "gradient_norm", True))
        ]
        rows = [{"model": name, **row} for name, layers in found.items() for row in layers]
        return book.conclude(
            rows, panels, "In the paper, residual nets respond less than plain ones, and less with depth."
        )


def _responses(specimen: Specimen) -> list[dict[str, Any]]:
    return layer_responses(specimen.weights.model(), *specimen.gradient_batch)
