"""Studies that set networks side by side: degradation and shortcuts, which train them alike, and cost."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import keras

from keras_resnet.builders import ResNet
from keras_resnet.config.architecture import FOUR_STAGE, SMALL_IMAGE, Family, family_of
from keras_resnet.config.settings import DEPTH, STUDY_DEPTHS, TrainSettings, default_family
from keras_resnet.config.study import TrainingStudySettings
from keras_resnet.console import note, working
from keras_resnet.data.dataset import Dataset
from keras_resnet.data.sources import DataLike
from keras_resnet.errors import Diverged, UserError
from keras_resnet.inference.load import load
from keras_resnet.models.backbone import total
from keras_resnet.reports.charts import Panel, series
from keras_resnet.runs import Run, scratch
from keras_resnet.studies.folder import study_folder
from keras_resnet.tasks import TASKS, ImageLabels, require
from keras_resnet.training.dataset import open_training_data, prepare_data
from keras_resnet.training.history import read_history
from keras_resnet.training.plan import Job, make_job, starting_weights
from keras_resnet.training.train import run_job

DEFAULT_EPOCHS = 5
TRAINING_IMAGES_SCORED = 2000
Variants = Mapping[str, Mapping[str, Any]]


def training_study(name: str, data: DataLike, folder: Path, settings: TrainingStudySettings) -> dict[str, Any]:
    dataset = open_training_data(data, settings, Run.begun(folder))
    require(TASKS[dataset.task], ImageLabels, "study")
    if (settings.weights or "none").lower() != "none" or settings.epochs == 0:
        raise UserError(f"The {name} study trains from scratch. Leave out --weights, and give --epochs 1 or more.")
    large = max(sides) > SMALL_IMAGE if (sides := settings.height_and_width) else dataset.is_large
    family = default_family(settings, photos=False, large=large)
    variants = {"degradation": _degradation, "shortcuts": _shortcuts}[name](settings, family)
    return _compare(name, variants, dataset, folder, settings)


def _degradation(settings: TrainingStudySettings, usual_family: Family) -> Variants:
    depths = settings.depths or STUDY_DEPTHS[usual_family]
    if len(set(depths)) < 2 or settings.shortcut == "none":
        raise UserError("Degradation compares plain and residual nets: give two depths or more, and a real shortcut.")
    family = settings.family or family_of(depths)
    return {
        f"{kind}-{depth}": {"depth": depth, "family": family, "shortcut": shortcut}
        for kind, shortcut in (("plain", "none"), ("resnet", settings.shortcut or "A"))
        for depth in depths
    }


def _shortcuts(settings: TrainingStudySettings, usual_family: Family) -> Variants:
    if len(settings.depths) > 1:
        raise UserError("The shortcuts study trains at one depth. Give --depth.")
    depth = settings.depth or (settings.depths or [DEPTH[usual_family]])[0]
    base = settings.replace(depth=None if settings.stages else depth).architecture()
    own = {"depth": None, "stages": base.stages, "family": base.family, "block": base.block, "shortcut": "A"}
    scale = 0.5 if settings.shortcut_scale is None else settings.shortcut_scale
    # A branch of one layer takes more blocks to reach the same depth.
    layers = [blocks * (base.depth - 2) // sum(base.stages) for blocks in base.stages]
    changes: Variants = {
        **{name: {"shortcut": name} for name in ("A", "B", "C", "none")},
        f"scaled-{scale:g}": {"shortcut_scale": scale},
        "one-layer-branch": {"block": "single", "stages": layers},
        "concatenation": {"merge": "concat"},
    }
    return {name: own | {"shortcut_scale": 1} | dict(change) for name, change in changes.items()}


def _compare(study: str, variants: Variants, data: Dataset, folder: Path, settings: TrainSettings) -> dict[str, Any]:
    # The paper's SGD, cut short, leaves deep nets on their first plateau. Data-dependent initialisation would favour
    # some variants.
    defaults = {"recipe": "fast", "head_start": False, "epochs": DEFAULT_EPOCHS, "weights": "none"}
    shared = TrainSettings.of(defaults | settings.given(TrainSettings))
    each = {name: shared.replace(**changes) for name, changes in variants.items()}
    networks = {name: starting_weights(own, data) for name, own in each.items()}
    asked = {"data": data.record().fingerprint, "variants": list(variants), **shared.given(TrainSettings)}
    with study_folder(folder, study, asked) as store, scratch(folder) as cache:
        data = prepare_data(data, next(iter(networks.values())), shared, cache, Run.begun(folder))
        rows: list[dict[str, Any]] = []
        for name, own in each.items():
            note(f"Network {name} ({len(rows)} of {len(each)} done):")
            job = make_job(networks[name], data, own)
            rows.append({"network": name, **store.cached(name, partial(_train, job, folder / name))})
        histories = {name: read_history(folder / name) for name in variants}
        labels = {"accuracy": "training error during the epoch, %", "val_accuracy": "validation error, %"}
        panels = [
            Panel("epoch", label, {name: series(history, key, -100, 100) for name, history in histories.items()})
            for key, label in labels.items()
        ]
        scored = [row for row in rows if "test_error" in row]
        finals = {"test": ([row["network"] for row in scored], [100 * row["test_error"] for row in scored])}
        return store.write_report(
            rows, [*panels, Panel("", "final test error, %", finals, bars=True)] if scored else panels
        )


def _train(job: Job, folder: Path) -> dict[str, Any]:
    try:
        run = run_job(job, folder)
    except Diverged:
        return {"failure": "diverged"}
    task, sample = job.task, job.data.splits["train"].sample(TRAINING_IMAGES_SCORED)
    errors = {f"{part}_error": 1 - run.metrics[part][task.metric] for part in ("val", "test") if part in run.metrics}
    train_error = 1 - task.measure(load(run).predict(sample), task.targets(sample.labels), task.metric)
    return {"parameters": run.metrics["parameters"], "train_error": train_error, **errors}


@working("Building and counting the networks")
def cost(folder: Path) -> dict[str, Any]:
    builders = {f"ResNet-{depth}": partial(ResNet, depth) for depth in FOUR_STAGE}
    builders["VGG-19"] = partial(keras.applications.VGG19, weights=None)
    with study_folder(folder, "cost", {"size": 224, "classes": 1000}) as store:
        rows = [{"network": name, **store.cached(name, partial(_count, build))} for name, build in builders.items()]
        axes = {"parameters": ("parameters, millions", 1e6), "multiply_adds": ("multiply-adds, billions", 1e9)}
        panels = [
            Panel("", label, {"": (list(builders), [row[key] / unit for row in rows])}, bars=True)
            for key, (label, unit) in axes.items()
        ]
        return store.write_report(rows, panels)


def _count(build: Callable[[], keras.Model]) -> dict[str, int]:
    # Counting needs shapes alone, and variables made in this scope hold no values.
    with keras.StatelessScope(initialize_variables=False):
        counted = total(build())
    keras.backend.clear_session()
    return {"parameters": counted.parameters, "multiply_adds": counted.multiply_adds}
