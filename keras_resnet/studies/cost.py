"""Parameters and multiply-adds of the family beside VGG-19."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras

from keras_resnet.builders import ResNet
from keras_resnet.config.architecture import FOUR_STAGE
from keras_resnet.console import working
from keras_resnet.models.cost import total
from keras_resnet.reports.charts import Panel
from keras_resnet.studies.folder import study_folder


@working("Building and counting the networks")
def cost(folder: Path) -> dict[str, Any]:
    builders = {f"ResNet-{depth}": partial(ResNet, depth) for depth in FOUR_STAGE}
    builders["VGG-19"] = partial(keras.applications.VGG19, weights=None)
    with study_folder(folder, "cost", {"size": 224, "classes": 1000}) as store:
        rows = [{"network": name, **store.cached(name, partial(_count, build))} for name, build in builders.items()]
        panels = [
            Panel("", label, {"": (list(builders), [row[key] / unit for row in rows])}, bars=True)
            for label, key, unit in (
                ("parameters, millions", "parameters", 1e6),
                ("multiply-adds, billions", "multiply_adds", 1e9),
            )
        ]
        return store.write_report(rows, panels, "In the paper, even 152 layers cost fewer multiply-adds than VGG-19.")


def _count(build: Callable[[], keras.Model]) -> dict[str, int]:
    # Counting needs shapes alone, and variables made in this scope hold no values.
    with keras.StatelessScope(initialize_variables=False):
        counted = total(build())
    keras.backend.clear_session()
    return {"parameters": counted.parameters, "multiply_adds": counted.multiply_adds}
