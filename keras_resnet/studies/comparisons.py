"""Studies that train several networks alike: degradation and shortcuts."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from keras_resnet.config.architecture import SMALL_IMAGE, Family, family_of
from keras_resnet.config.defaults import DEPTH, STUDY_DEPTHS, default_family
from keras_resnet.config.settings import TrainSettings
from keras_resnet.config.study import TrainingStudySettings
from keras_resnet.console import note
from keras_resnet.data.dataset import Dataset
from keras_resnet.errors import Diverged, UserError
from keras_resnet.inference.load import load
from keras_resnet.reports.charts import Panel, series
from keras_resnet.runs import scratch
from keras_resnet.studies.folder import study_folder
from keras_resnet.training.history import read_history
from keras_resnet.training.job import Job, make_job, starting_weights
from keras_resnet.training.preparation import prepare_data
from keras_resnet.training.train import run_job

DEFAULT_EPOCHS = 5
TRAINING_IMAGES_SCORED = 2000
Variants = Mapping[str, Mapping[str, Any]]


def degradation(data: Dataset, folder: Path, settings: TrainingStudySettings) -> dict[str, Any]:
    depths = settings.depths or STUDY_DEPTHS[_family(data, settings)]
    if len(set(depths)) < 2 or settings.shortcut == "none":
        raise UserError("Degradation compares plain and residual nets: give two depths or more, and a real shortcut.")
    family = settings.family or family_of(depths)
    variants = {
        f"{kind}-{depth}": {"depth": depth, "family": family, "shortcut": shortcut}
        for kind, shortcut in (("plain", "none"), ("resnet", settings.shortcut or "A"))
        for depth in depths
    }
    expected = (
        "In the paper, the deeper plain net has the higher training error, and the deeper residual net the lower."
    )
    return _compare("degradation", variants, data, folder, settings, expected)


def shortcuts(data: Dataset, folder: Path, settings: TrainingStudySettings) -> dict[str, Any]:
    if len(settings.depths) > 1:
        raise UserError("The shortcuts study trains at one depth. Give --depth.")
    depth = settings.depth or (settings.depths or [DEPTH[_family(data, settings)]])[0]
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
    variants = {name: own | {"shortcut_scale": 1} | dict(change) for name, change in changes.items()}
    expected = (
        "In the paper, A, B and C differ little and all beat none. Later work found that scaling hurts deep nets."
    )
    return _compare("shortcuts", variants, data, folder, settings, expected)


def _family(data: Dataset, settings: TrainSettings) -> Family:
    large = max(sides) > SMALL_IMAGE if (sides := settings.height_and_width) else data.is_large
    return default_family(settings, photos=False, large=large)


def _compare(
    study: str, variants: Variants, data: Dataset, folder: Path, settings: TrainingStudySettings, expected: str
) -> dict[str, Any]:
    if (settings.weights or "none").lower() != "none":
        raise UserError(f"The {study} study trains from scratch. Leave out --weights.")
    # The paper's SGD, cut short, leaves deep nets on their first plateau. Data-dependent initialisation would favour
    # some variants.
    defaults = {"recipe": "fast", "head_start": False, "epochs": DEFAULT_EPOCHS, "weights": "none"}
    shared = TrainSettings.of(defaults | settings.given(TrainSettings))
    each = {name: shared.replace(**changes) for name, changes in variants.items()}
    networks = {name: starting_weights(own, data) for name, own in each.items()}
    asked = {"data": data.record().fingerprint, "variants": list(variants), **shared.given(TrainSettings)}
    with study_folder(folder, study, asked) as store, scratch(folder) as cache:
        data = prepare_data(data, next(iter(networks.values())), shared, folder, cache)
        rows: list[dict[str, Any]] = []
        for name, own in each.items():
            note(f"Network {name} ({len(rows)} of {len(each)} done):")
            job = make_job(networks[name], data, own)
            rows.append({"network": name, **store.cached(name, partial(_train, job, folder / name, cache))})
        histories = {name: read_history(folder / name) for name in variants}
        panels = [
            Panel("epoch", label, {name: series(history, key, -100, 100) for name, history in histories.items()})
            for label, key in (
                ("training error during the epoch, %", "accuracy"),
                ("validation error, %", "val_accuracy"),
            )
        ]
        scored = [row for row in rows if "test_error" in row]
        finals = {"test": ([row["network"] for row in scored], [100 * row["test_error"] for row in scored])}
        return store.write_report(
            rows, panels + [Panel("", "final test error, %", finals, bars=True)] * bool(scored), expected
        )


def _train(job: Job, folder: Path, cache: Path) -> dict[str, Any]:
    note(f"Variant {folder.name}:")
    try:
        run = run_job(job, folder, cache)
    except Diverged:
        return {"failure": "diverged"}
    sample = job.data.splits["train"].sample(TRAINING_IMAGES_SCORED)
    task = job.task
    errors = {f"{part}_error": 1 - run.metrics[part][task.metric] for part in ("val", "test") if part in run.metrics}
    train_error = 1 - task.score(load(run).predict(sample), task.targets(sample.labels))[task.metric]
    return {"parameters": run.metrics["parameters"], "train_error": train_error, **errors}
