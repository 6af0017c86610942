"""Run a search into a folder, or go on with the one that is there."""

import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from keras_resnet.config.arguments import SearchArguments
from keras_resnet.config.defaults import PRETRAINED_SEARCH_SHORTCUTS
from keras_resnet.config.search import SearchRecord, SearchSettings
from keras_resnet.config.stored import RunRecord, library_versions
from keras_resnet.console import note
from keras_resnet.data.sources import DataLike
from keras_resnet.files import LOCK, locked, remove_own
from keras_resnet.notebook import search_card
from keras_resnet.reports.search_report import write_search_report
from keras_resnet.runs import MODEL_FILE, RUN_FILE, SEARCH_FILE, WINNER, Run, claimed, refuse_changes, scratch
from keras_resnet.runtime.gpus import share_gpu_memory
from keras_resnet.runtime.precision import choose_runtime
from keras_resnet.runtime.seeds import own_random_state
from keras_resnet.search import child
from keras_resnet.search.estimate import estimate
from keras_resnet.search.launcher import Launcher
from keras_resnet.search.oracle import StatelessOracle, chief_address, cluster_role, oracle_server
from keras_resnet.search.preparation import with_prepared_data
from keras_resnet.search.results import headline
from keras_resnet.search.space import Space, make_space
from keras_resnet.search.store import SearchStore, TrialSpec
from keras_resnet.search.strategy import Strategy
from keras_resnet.search.tuner import recorded_oracle
from keras_resnet.search.verdict import summarise
from keras_resnet.search.workers import POLL_SECONDS, run_workers
from keras_resnet.serving.export import export, require_tensorflow
from keras_resnet.tasks import ranking_note, task_of
from keras_resnet.training import checkpoint
from keras_resnet.training.history import read_history
from keras_resnet.training.own_weights import with_weights_on_disk
from keras_resnet.training.preparation import open_training_data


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

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Search({str(self.folder)!r}, trials={len(self.trials)}, best={self.best and self.best['name']!r})"

    def _repr_html_(self) -> str:
        return search_card(self.folder, self.result)


@own_random_state()
def tune(
    data: DataLike,
    out: str | os.PathLike[str],
    *,
    config: str | Path | None = None,
    dry_run: bool = False,
    **settings: Unpack[SearchArguments],
) -> Search:
    """Search on DATA, and keep the winner as an ordinary run in `out`/best. The same call again resumes.

    `settings` are the flags of `keras-resnet tune`, with underscores, and override the `config` file.
    """
    chosen = SearchSettings.gather(config, with_weights_on_disk(settings, out))
    folder, started = Path(out).expanduser(), time.time()
    if chosen.export:
        require_tensorflow()
    share_gpu_memory()
    # What would fail every trial stops the search here.
    choose_runtime(chosen.precision, chosen.xla)
    role = cluster_role()
    # A search that resumes keeps the default space and the metric that it began with.
    begun = SearchStore(folder).read() if (folder / SEARCH_FILE).is_file() else None
    shortcuts = begun.pretrained_shortcuts if begun else PRETRAINED_SEARCH_SHORTCUTS
    space = make_space(chosen, open_training_data(folder, data, chosen), shortcuts)
    space = replace(space, metric=begun.metric) if begun else space
    if dry_run:
        with (
            tempfile.TemporaryDirectory() as temporary,
            _with_prepared_data(space, chosen, Path(temporary)) as (space, cache),
        ):
            store = SearchStore(Path(temporary))
            with Launcher(space, store, cache) as launcher:
                launcher.measure_costs(child.COSTS_AND_STEP_TIME)
            return Search(folder, estimate(space, chosen, store))
    if role and "chief" not in role:
        _work_for_chief(space, chosen, SearchStore(folder), role)
        return Search(folder, {"trials": [], "best": None, "notes": [f"{role} is done. The chief has the result."]})

    with claimed(folder, SEARCH_FILE), _with_prepared_data(space, chosen, folder) as (space, cache):
        store = SearchStore(folder)
        record = _checked_record(space, chosen, store)
        if record.status != "finished":
            if record.status == "running":
                record = record.replace(deadline=started + 60 * chosen.time_budget if chosen.time_budget else None)
                store.write(record)
                store.forget_transient_failures()
            with Launcher(space, store, cache) as launcher:
                record = _search(launcher, chosen, record, is_chief=bool(role))
        recorded_oracle(store).save()
        result = dict(record.result or {})
        if chosen.export and not _is_exported(result, chosen.export):
            result["export"] = str(export(folder, chosen.export))
            store.write(record.replace(result=result))
    return Search(folder, result)


def _is_exported(result: dict[str, Any], base: str) -> bool:
    version = Path(result.get("export", ""))
    return "export" in result and version.is_dir() and version.parent.resolve() == Path(base).expanduser().resolve()


@contextmanager
def _with_prepared_data(
    space: Space, settings: SearchSettings, folder: Path, home: Path | None = None
) -> Iterator[tuple[Space, Path]]:
    """The space with its data decoded and split, and the cache's folder. That is under `home`, if one is given."""
    with scratch(home or folder) as cache:
        yield with_prepared_data(space, settings, SearchStore(folder), cache), cache


def _checked_record(space: Space, settings: SearchSettings, store: SearchStore) -> SearchRecord:
    """A new search's record, or the one on disk if its settings and data are the same as now."""
    record = SearchRecord(
        settings=settings.identity(),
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


def _search(launcher: Launcher, settings: SearchSettings, record: SearchRecord, *, is_chief: bool) -> SearchRecord:
    space, store = launcher.space, launcher.store
    launcher.measure_costs()
    oracle = StatelessOracle(Strategy(space.points, settings, store), store, space.score_key)
    address = chief_address()
    with oracle_server(oracle, *address) if is_chief else nullcontext():
        if is_chief and record.status == "running":
            note(f"The chief is listening on {':'.join(address)}.")
            while not oracle.is_over():
                time.sleep(POLL_SECONDS)
        elif record.status == "running":
            run_workers(oracle, launcher, settings.workers, "worker")
        result = space.scoring | summarise(space.points, settings, store, space.score_key)
        store.write(record.replace(status="choosing"))
        winner = launcher.finish_winner(result["best"]["name"])

    task = task_of(winner.record)
    if result["metric"] != task.metric:
        result["notes"].insert(0, ranking_note(task, result["metric"], bool(settings.metric)))
    test = {f"test_{name}": value for name, value in headline(task, winner.metrics.get("test", {})).items()}
    result["best"] |= {"run": str(winner.folder), **test}
    histories = {row["name"]: read_history(store.run_folder(TrialSpec(row["name"]))) for row in result["trials"]}
    write_search_report(store.folder / "report.html", result, histories, winner.record, task)
    record = record.replace(status="finished", result=result)
    store.write(record)
    for trial in store.folder.glob(f"trials/*/{RUN_FILE}"):
        checkpoint.remove_all(trial.parent, RunRecord.read(trial).settings.recipe)
    for claim in store.folder.glob(".claims/*"):
        remove_own(claim, re.escape(LOCK))
    return record


def _work_for_chief(space: Space, settings: SearchSettings, store: SearchStore, role: str) -> None:
    if not (store.folder / SEARCH_FILE).exists():
        note(f"Waiting for the chief to start the search in {store.folder}, which all machines must share.")
    while not (store.folder / SEARCH_FILE).exists():
        time.sleep(POLL_SECONDS)
    home = store.folder / ".workers" / Path(role).name
    with locked(home), _with_prepared_data(space, settings, store.folder, home) as (space, cache):
        _checked_record(space, settings, store)
        oracle = StatelessOracle(Strategy(space.points, settings, store), store, space.score_key)
        with Launcher(space, store, cache) as launcher:
            run_workers(oracle, launcher, settings.workers, role)
