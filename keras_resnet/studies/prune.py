"""Drop the blocks that matter least until a limit is met, then fine-tune into an ordinary run."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_resnet.config.recipe import Phase, Recipe, RecipeName, resolve_recipe
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.study import PruneSettings
from keras_resnet.console import note, tracked
from keras_resnet.data.cache import decode_once
from keras_resnet.data.dataset import Split
from keras_resnet.data.sources import DataLike
from keras_resnet.data.statistics import centre_views
from keras_resnet.errors import UserError
from keras_resnet.files import write_text
from keras_resnet.inference.fitted import run_data, training_images
from keras_resnet.models.backbone import total
from keras_resnet.models.names import LOGITS, Place
from keras_resnet.models.pretrained.sources import open_weights
from keras_resnet.models.pretrained.weights import Weights, removable_blocks, without_blocks
from keras_resnet.runs import Run, claimed, is_run, refuse_changes, scratch
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.serving.latency import serving_latency_ms
from keras_resnet.studies.trained_model import GatedModel, block_name
from keras_resnet.tasks import ImageLabels, require, task_of
from keras_resnet.training.head import Probe
from keras_resnet.training.plan import Job
from keras_resnet.training.train import run_job

PRUNING_FILE = "pruning.json"
RANKING_IMAGES = 500
RECOVERY = (Phase(name="fine-tuning", must_improve=True, judged_by_metric=True),)


@own_random_state()
def prune(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: DataLike | None = None,
    **limits: Any,
) -> Run:
    """Prune the run `model` into the new run `out`, within `max_params` or `max_latency_ms`. The same call resumes."""
    settings, folder = PruneSettings.of(limits), Path(out).expanduser()
    if not (settings.max_params or settings.max_latency_ms):
        raise UserError("Give a limit to prune to: --max-params or --max-latency-ms.")
    if not is_run(model):
        raise UserError(f"{model} is not a run. Pruning needs a run's validation split: train with --weights first.")
    parent = Run.open(model)
    weights = open_weights(model)
    task = require(task_of(weights.record), ImageLabels, "prune")
    removable_blocks(weights)
    dataset = run_data(parent, data)
    if "val" not in dataset.splits:
        raise UserError(f"{model} was trained with no validation split, on which blocks could be ranked.")
    asked = {"parent": weights.source, **dict(settings)}
    # The choice of blocks is kept before the run starts: latency would measure differently on a resume.
    with claimed(folder, PRUNING_FILE), scratch(folder) as cache:
        inherited = training_images(parent, head=False)
        dataset = replace(decode_once(dataset, weights.record.preprocessing, cache), inherited=inherited)
        if parent.metrics.get("out_of_fold"):
            # Blocks are ranked on the validation images, which the run's own head was fitted on.
            probe = Probe.of(task.model_with(weights), weights.record, dataset)
            head = probe.fit(probe.training)
            weights = replace(weights, tensors=weights.tensors | {LOGITS: [head.kernel, head.bias]})
        if not (folder / PRUNING_FILE).exists():
            steps = _choose(weights, task, dataset.splits["val"], settings)
            write_text(folder / PRUNING_FILE, json.dumps({"asked": asked, "steps": steps}, indent=2))
        kept = json.loads((folder / PRUNING_FILE).read_bytes())
        refuse_changes(folder, kept["asked"], asked)
        pruned = without_blocks(weights, [tuple(step["dropped"]) for step in kept["steps"][1:]])
        recipe = _recovery_recipe(parent.record.settings.recipe, pruned, len(dataset.splits["train"]), settings.epochs)
        network = parent.record.settings.model.replace(architecture=pruned.record.architecture)
        plan = parent.record.settings.replace(model=network, recipe=recipe, weights=weights.source)
        return run_job(Job(plan, dataset, pruned, TrainSettings()), folder)


def _choose(weights: Weights, task: ImageLabels, val: Split, settings: PruneSettings) -> list[dict[str, Any]]:
    """Greedily, by validation loss. The first step is the whole model."""

    def measure_costs(dropped: list[Place]) -> dict[str, Any]:
        model = task.model_with(without_blocks(weights, dropped))
        timed = {"latency_ms": round(serving_latency_ms(model), 2)} if settings.max_latency_ms else {}
        return {"parameters": total(model).parameters, **timed}

    def fits(cost: dict[str, Any]) -> bool:
        limits = {"parameters": settings.max_params, "latency_ms": settings.max_latency_ms}
        return all(cost[key] <= limit for key, limit in limits.items() if limit)

    def describe(cost: dict[str, Any]) -> str:
        return f"{cost['parameters']:,} parameters" + (f", {cost['latency_ms']} ms" if "latency_ms" in cost else "")

    left, steps = removable_blocks(weights), [measure_costs([])]
    if fits(steps[0]):
        raise UserError(f"{weights.source} is within the limit already, with {describe(steps[0])}.")
    if not fits(least := measure_costs(left)):
        raise UserError(f"The limit can't be met: with one block per stage, the model still has {describe(least)}.")
    images, val = centre_views(val.sample(RANKING_IMAGES), weights.record.preprocessing)
    gated, dropped = GatedModel(task.model_with(weights), weights.record.architecture, task), list[Place]()
    while left and not fits(steps[-1]):
        places = tracked("Ranking blocks", left, len(left), "block")
        scores = {place: gated.without([*dropped, place], images, task.targets(val.labels)) for place in places}
        place = min(left, key=lambda place: scores[place]["loss"])
        left.remove(place)
        dropped.append(place)
        steps.append({"dropped": place, **measure_costs(dropped), "val_error": scores[place]["error"]})
        note(f"Dropped block {block_name(place)}: {describe(steps[-1])}, validation error {scores[place]['error']:.1%}")
    return steps


def _recovery_recipe(before: Recipe, pruned: Weights, images: int, epochs: int) -> Recipe:
    """All layers train, batch norm included: the blocks after a gap see new statistics."""
    options = TrainSettings(epochs=epochs, balance_classes=before.balance_classes)
    name: RecipeName = "finetune" if before.optimizer == "adamw" else "fast"
    recipe = resolve_recipe(
        name,
        options,
        pruned.record.architecture,
        images=images,
        side=pruned.record.preprocessing.side,
        flip=before.flip,
        kernel_scale=pruned.kernel_scale,
    )
    rate = recipe.learning_rate / (1 if recipe.optimizer == "adamw" else 4)
    return recipe.replace(phases=RECOVERY, learning_rate=rate, shift=before.shift, min_area=before.min_area)
