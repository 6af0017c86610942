"""What a search would cost, for `--dry-run`."""

from typing import Any

from keras_resnet.config.recipe import Recipe
from keras_resnet.config.search import SearchSettings
from keras_resnet.data.loader import Loader
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.search.results import point_row
from keras_resnet.search.space import Space
from keras_resnet.search.store import SearchStore
from keras_resnet.search.strategy import Strategy
from keras_resnet.serving.latency import median_ms
from keras_resnet.training.fitting import training_model
from keras_resnet.training.job import Job


def step_seconds(job: Job) -> float:
    runtime = choose_runtime(job.settings.precision, job.settings.xla)
    loader = Loader(job.data.splits["train"], job.task.targets, job.plan)
    # The last phase is the slowest.
    model, loader = training_model(job.build(runtime.precision), job.plan.recipe.phases[-1], loader, job.task, runtime)
    batch = loader.at(job.plan.recipe.steps)
    return median_ms(lambda: model.train_on_batch(*batch)) / 1000


def _certain_steps(recipe: Recipe) -> float:
    """Without the phases that wait for a promise of gain. A pass for features costs about a fifth of an epoch."""
    return sum(
        recipe.steps_per_epoch / 5 if phase.method == "probe" else recipe.steps
        for phase in recipe.phases
        if not phase.needs_promise
    )


def estimate(space: Space, settings: SearchSettings, store: SearchStore) -> dict[str, Any]:
    strategy = Strategy(space.points, settings, store)
    planned, rows = strategy.initial_points(), []
    # The number of steps depends only on whether a point is pretrained.
    examples = {point.pretrained: point for point in space.points}
    steps = {pretrained: _certain_steps(space.job(point).plan.recipe) for pretrained, point in examples.items()}
    for point in space.points:
        row, cost = point_row(point, settings, store, space.score_key), store.cost(point)
        if point.name in planned and cost and cost.step_seconds:
            row |= {"status": "planned", "estimated_seconds": round(cost.step_seconds * steps[point.pretrained], 1)}
        rows.append(row)
    total = sum(row.get("estimated_seconds", 0) for row in rows) * strategy.expected_share()
    return space.scoring | {"trials": rows, "best": None, "estimated_seconds": round(total, 1), "notes": []}
