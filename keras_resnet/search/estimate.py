"""What a search would cost, for `--dry-run`."""

from typing import Any

from keras_resnet.config.search import SearchSettings
from keras_resnet.models.precision import choose_runtime
from keras_resnet.search.ledger import Ledger
from keras_resnet.search.results import point_row
from keras_resnet.search.space import Space
from keras_resnet.search.strategy import Strategy
from keras_resnet.serving.latency import median_ms
from keras_resnet.training.batches import AugmentedBatches
from keras_resnet.training.job import Job
from keras_resnet.training.optimizers import make_optimizer


def step_seconds(job: Job) -> float:
    runtime = choose_runtime(job.settings.precision, job.settings.xla)
    model, recipe = job.build(runtime.precision), job.plan.recipe
    model.compile(make_optimizer(recipe), "categorical_crossentropy", jit_compile=runtime.xla)
    batch = AugmentedBatches(job.data.splits["train"], len(job.data.class_names), job.plan).at(recipe.steps)
    return median_ms(lambda: model.train_on_batch(*batch)) / 1000


def estimate(space: Space, settings: SearchSettings, ledger: Ledger) -> dict[str, Any]:
    strategy = Strategy(space.points, settings, ledger)
    planned, rows = strategy.first_names(), []
    steps = {point.pretrained: point for point in space.points}
    lengths = {pretrained: space.job(point).plan.recipe.steps for pretrained, point in steps.items()}
    for point in space.points:
        row, cost = point_row(point, settings, ledger), ledger.cost(point)
        if point.name in planned and cost and cost.step_seconds:
            row |= {"status": "planned", "estimated_seconds": round(cost.step_seconds * lengths[point.pretrained], 1)}
        rows.append(row)
    total = sum(row.get("estimated_seconds", 0) for row in rows) * strategy.expected_share()
    return {"trials": rows, "best": None, "estimated_seconds": round(total, 1), "notes": []}
