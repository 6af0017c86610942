"""Run a search into a folder, or go on with the one that is there."""

import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keras_resnet.config.search import SearchRecord, SearchSettings
from keras_resnet.config.settings import PRETRAINED_SEARCH_SHORTCUTS
from keras_resnet.config.stored import RunRecord, library_versions
from keras_resnet.console import note
from keras_resnet.data.sources import DataLike
from keras_resnet.files import LOCK, locked, remove_own
from keras_resnet.reports.search_report import SearchReport
from keras_resnet.runs import MODEL_FILE, RUN_FILE, SEARCH_FILE, WINNER, Run, claimed, refuse_changes, scratch
from keras_resnet.runtime.hardware import share_gpu_memory
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.runtime.processes import own_random_state
from keras_resnet.search.oracle import SearchOracle, oracle_server
from keras_resnet.search.ranking import summarise
from keras_resnet.search.results import SearchStore
from keras_resnet.search.space import TRIALS, Space, make_space
from keras_resnet.search.tuner import recorded_oracle
from keras_resnet.search.workers import POLL_SECONDS, Launcher, chief_address, cluster_role
from keras_resnet.serving.export import export, require_tensorflow
from keras_resnet.tasks import TASKS, ranking_note, scoring_of
from keras_resnet.training import checkpoint
from keras_resnet.training.dataset import open_training_data
from keras_resnet.training.history import read_history
from keras_resnet.training.plan import with_weights_on_disk


@dataclass(frozen=True)
class Search(os.PathLike[str]):
    """A search's result. As a path, it stands for its winner."""

    folder: Path
    result: dict[str, Any]

    @property
    def trials(self) -> list[dict[str, Any]]:
        return self.result["trials"]

    @property
    def best(self) -> dict[str, Any] | None:
        return self.result["best"]

    @property
    def report(self) -> SearchReport:
        return SearchReport(self.result, *scoring_of(self.result))

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Search({str(self.folder)!r}, trials={len(self.trials)}, best={self.best and self.best['name']!r})"

    def _repr_html_(self) -> str:
        return self.report.card(self.folder / "report.html")


@own_random_state()
def tune(
    data: DataLike,
    out: str | os.PathLike[str],
    *,
    config: str | Path | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Search:
    """Search on DATA, and keep the winner as an ordinary run in `out`/best. The same call again resumes.

    `settings` are the flags of `keras-resnet tune`, with underscores, and override the `config` file.
    """
    chosen = SearchSettings.gather(config, with_weights_on_disk(settings, out))
    folder, started, role = Path(out).expanduser(), time.time(), cluster_role()
    if chosen.export:
        require_tensorflow()
    share_gpu_memory()
    # What would fail every trial stops the search here.
    choose_runtime(chosen.precision, chosen.xla)
    # A search that resumes keeps the default space and the metric that it began with.
    begun = SearchRecord.read(folder / SEARCH_FILE) if (folder / SEARCH_FILE).is_file() else None
    shortcuts = begun.pretrained_shortcuts if begun else PRETRAINED_SEARCH_SHORTCUTS
    space = make_space(chosen, open_training_data(data, chosen, Run.begun(folder)), shortcuts)
    space = replace(space, metric=begun.metric) if begun else space
    task = TASKS[space.data.task]
    store = SearchStore(folder, chosen, task, task.metrics[space.metric or task.metric])
    if dry_run:
        return Search(folder, _estimate(space, store))
    if role and "chief" not in role:
        return Search(folder, _work_for_chief(space, store, role))

    with claimed(folder, SEARCH_FILE), _launcher(space, store, folder) as launcher:
        record = _checked_record(launcher.space, store)
        if record.status == "running":
            record = record.replace(deadline=started + 60 * chosen.time_budget if chosen.time_budget else None)
            store.write(record)
            store.forget_transient_failures()
        if record.status != "finished":
            record = _search(launcher, record, is_chief=bool(role))
        launcher.close()
        recorded_oracle(folder).save()
        result = dict(record.result or {})
        if chosen.export and not _is_exported(result, chosen.export):
            result["export"] = str(export(folder, chosen.export))
            store.write(record.replace(result=result))
    return Search(folder, result)


@contextmanager
def _launcher(space: Space, store: SearchStore, home: Path) -> Iterator[Launcher]:
    """With the data decoded and split, in a cache under `home`."""
    with scratch(home) as cache:
        prepared = space.with_prepared_data(store.settings, store.folder, cache)
        with closing(Launcher(prepared, store, cache)) as launcher:
            yield launcher


def _checked_record(space: Space, store: SearchStore) -> SearchRecord:
    """A new search's record, or the one on disk if its settings and data are the same as now."""
    record = SearchRecord(
        settings=store.settings.identity(),
        data=space.data.record().identity(),
        pretrained_shortcuts=PRETRAINED_SEARCH_SHORTCUTS,
        metric=space.metric,
        versions=library_versions(),
    )
    if not (store.folder / SEARCH_FILE).exists():
        return record
    earlier = store.read()
    refuse_changes(store.folder, earlier.settings, record.settings)
    if Run.begun(store.folder):
        refuse_changes(store.folder, earlier.data, record.data)
    # The winner is finished again if its model has gone.
    lost = earlier.status == "finished" and not (store.folder / WINNER / MODEL_FILE).exists()
    return earlier.replace(data=record.data, status="choosing" if lost else earlier.status)


def _search(launcher: Launcher, record: SearchRecord, *, is_chief: bool) -> SearchRecord:
    points, store, address = launcher.space.points, launcher.store, chief_address().values()
    launcher.measure()
    oracle = SearchOracle(store, points)
    with oracle_server(oracle, *address) if is_chief else nullcontext():
        if is_chief and record.status == "running":
            note(f"The chief is listening on {':'.join(address)}.")
            while oracle.due():
                time.sleep(POLL_SECONDS)
        elif record.status == "running":
            launcher.run_workers(oracle, "worker")
        result = summarise(points, store)
        store.write(record.replace(status="choosing"))
        launcher.finish_winner(result["best"]["name"])

    winner, task = Run.open(store.folder / WINNER), store.task
    if store.metric.key != task.metric:
        result["notes"].insert(0, ranking_note(task, store.metric.key, bool(store.settings.metric)))
    test, keys = winner.metrics.get("test", {}), [key + end for key in task.metrics for end in ("", "_interval")]
    result["best"] |= {"run": str(winner.folder), **{f"test_{key}": test.get(key) for key in keys}}
    histories = {point.name: read_history(store.run_folder(point.name)) for point in points}
    Search(store.folder, result).report.write(store.folder / "report.html", histories, winner)
    record = record.replace(status="finished", result=result)
    store.write(record)
    for trial in store.folder.glob(f"{TRIALS}/*/{RUN_FILE}"):
        checkpoint.remove_all(trial.parent, RunRecord.read(trial).settings.recipe)
    for claim in store.folder.glob(".claims/*"):
        remove_own(claim, re.escape(LOCK))
    return record


def _is_exported(result: dict[str, Any], base: str) -> bool:
    version = Path(result.get("export", ""))
    return "export" in result and version.is_dir() and version.parent.resolve() == Path(base).expanduser().resolve()


def _estimate(space: Space, store: SearchStore) -> dict[str, Any]:
    """The result of `--dry-run`."""
    with tempfile.TemporaryDirectory() as temporary:
        store = replace(store, folder=Path(temporary))
        with _launcher(space, store, store.folder) as launcher:
            launcher.measure(time_steps=True)
        oracle, rows = SearchOracle(store, space.points), {point.name: store.row(point) for point in space.points}
        for name in oracle.initial_points():
            cost = store.cost(oracle.points[name])
            rows[name] |= {"status": "planned", "estimated_seconds": cost and cost.estimated_seconds}
    seconds = sum(row.get("estimated_seconds", 0) for row in rows.values()) * oracle.expected_share()
    scoring = {"task": store.task.name, "metric": store.metric.key}
    return scoring | {"trials": list(rows.values()), "best": None, "estimated_seconds": round(seconds, 1), "notes": []}


def _work_for_chief(space: Space, store: SearchStore, role: str) -> dict[str, Any]:
    if not (store.folder / SEARCH_FILE).exists():
        note(f"Waiting for the chief to start the search in {store.folder}, which all machines must share.")
    while not (store.folder / SEARCH_FILE).exists():
        time.sleep(POLL_SECONDS)
    home = store.folder / ".workers" / Path(role).name
    with locked(home), _launcher(space, store, home) as launcher:
        _checked_record(launcher.space, store)
        launcher.run_workers(SearchOracle(store, space.points), role)
    return {"trials": [], "best": None, "notes": [f"{role} is done. The chief has the result."]}
