"""Run a search into a folder, or go on with the one that is there."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keras_resnet.config.search import SearchRecord, SearchSettings
from keras_resnet.config.stored import library_versions
from keras_resnet.console import note
from keras_resnet.data.sources import DataLike
from keras_resnet.files import LOCK, locked, remove_own
from keras_resnet.reports.search_report import write_search_report
from keras_resnet.runs import MODEL_FILE, RUN_FILE, SEARCH_FILE, WINNER, Run, claimed, refuse_changes, scratch
from keras_resnet.search import child
from keras_resnet.search.estimate import estimate
from keras_resnet.search.launcher import Launcher
from keras_resnet.search.ledger import Ledger, Task
from keras_resnet.search.oracle import LedgerOracle, serving
from keras_resnet.search.results import summarise
from keras_resnet.search.space import Space, make_space
from keras_resnet.search.strategy import Strategy
from keras_resnet.search.workers import POLL_SECONDS, run_workers
from keras_resnet.serving.export import export, require_tensorflow
from keras_resnet.training import checkpoint
from keras_resnet.training.history import read_history
from keras_resnet.training.preparation import open_for, prepare_data
from keras_resnet.training.train import run_job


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
    chosen, folder, started = SearchSettings.gather(config, settings), Path(out).expanduser(), time.time()
    if chosen.export:
        require_tensorflow()
    role = _cluster_role()
    space = make_space(chosen, open_for(folder, data, chosen))
    if dry_run:
        with tempfile.TemporaryDirectory() as temporary, _prepared(space, chosen, Path(temporary)) as (space, cache):
            ledger = Ledger(Path(temporary))
            Launcher(space, ledger, cache).price(child.PRICE_AND_TIME)
            return Search(folder, estimate(space, chosen, ledger))
    if role and "chief" not in role:
        _work_for_chief(space, chosen, Ledger(folder), role)
        return Search(folder, {"trials": [], "best": None, "notes": [f"{role} is done. The chief has the result."]})

    with claimed(folder, SEARCH_FILE), _prepared(space, chosen, folder) as (space, cache):
        ledger = Ledger(folder)
        record = _resumed(space, chosen, ledger)
        if record.status != "finished":
            if record.status == "running":
                record = record.but(deadline=started + 60 * chosen.time_budget if chosen.time_budget else None)
                ledger.write(record)
            record = _conduct(Launcher(space, ledger, cache), chosen, record, is_chief=bool(role))
        result = dict(record.result or {})
        if chosen.export and not _is_exported(result, chosen.export):
            result["export"] = str(export(folder, chosen.export))
            ledger.write(record.but(result=result))
    return Search(folder, result)


def _cluster_role() -> str | None:
    role = os.environ.get("KERASTUNER_TUNER_ID")
    if role:
        os.environ.setdefault("KERASTUNER_ORACLE_IP", "127.0.0.1")
        os.environ.setdefault("KERASTUNER_ORACLE_PORT", "8000")
    return role


def _is_exported(result: dict[str, Any], base: str) -> bool:
    version = Path(result.get("export", ""))
    return "export" in result and version.is_dir() and version.parent.resolve() == Path(base).expanduser().resolve()


@contextmanager
def _prepared(
    space: Space, settings: SearchSettings, folder: Path, home: Path | None = None
) -> Iterator[tuple[Space, Path]]:
    """A worker keeps its cache in a `home` of its own."""
    with scratch(home or folder) as cache:
        yield replace(space, data=prepare_data(space.data, space.reference, settings, folder, cache, ranks=True)), cache


def _resumed(space: Space, settings: SearchSettings, ledger: Ledger) -> SearchRecord:
    record = SearchRecord(
        settings=settings.identity(), data=space.data.record().identity(), versions=library_versions()
    )
    if not (ledger.folder / SEARCH_FILE).exists():
        return record
    earlier = ledger.read()
    refuse_changes(ledger.folder, earlier.settings, record.settings)
    if Run.begun(ledger.folder):
        refuse_changes(ledger.folder, earlier.data, record.data)
    # The winner is finished again if its model has gone.
    lost = earlier.status == "finished" and not (ledger.folder / WINNER / MODEL_FILE).exists()
    return earlier.but(data=record.data, status="choosing" if lost else earlier.status)


def _conduct(launcher: Launcher, settings: SearchSettings, record: SearchRecord, *, is_chief: bool) -> SearchRecord:
    space, ledger = launcher.space, launcher.ledger
    launcher.price()
    oracle = LedgerOracle(Strategy(space.points, settings, ledger), ledger)
    address = [os.environ.get(f"KERASTUNER_ORACLE_{part}", "") for part in ("IP", "PORT")]
    with serving(oracle, *address) if is_chief else nullcontext():
        if is_chief and record.status == "running":
            note(f"The chief is listening on {':'.join(address)}.")
            while not oracle.is_over():
                time.sleep(POLL_SECONDS)
        elif record.status == "running":
            run_workers(oracle, launcher, settings.workers, "worker")
        result = summarise(space.points, settings, ledger)
        ledger.write(record.but(status="choosing"))
        winner = _finish_winner(space, settings, ledger, result["best"]["name"])

    result["best"] |= {"run": str(winner.folder), "test_top1": winner.metrics.get("test_top1")}
    histories = {row["name"]: read_history(ledger.run_folder(Task(row["name"]))) for row in result["trials"]}
    write_search_report(ledger.folder / "report.html", result, histories, winner.record)
    record = record.but(status="finished", result=result)
    ledger.write(record)
    for trial in ledger.folder.glob("trials/*"):
        checkpoint.remove_all(trial)
    for claim in ledger.folder.glob(".claims/*"):
        remove_own(claim, re.escape(LOCK))
    return record


def _finish_winner(space: Space, settings: SearchSettings, ledger: Ledger, name: str) -> Run:
    """Go on from the trial's checkpoint to the end of the schedule. Only here is the test split scored."""
    note(f"Finishing the winner, {name}:")
    point, folder = space.point(name), ledger.folder / WINNER
    job = space.job(point, epochs=settings.final_epochs or settings.epochs)
    trial = ledger.run_folder(Task(name)) / checkpoint.CHECKPOINTS
    with locked(folder), scratch(folder) as cache:
        if not (folder / RUN_FILE).exists() and trial.exists() and job.plan == space.job(point).plan:
            shutil.copytree(trial, folder / checkpoint.CHECKPOINTS, dirs_exist_ok=True)
        return run_job(job, folder, cache)


def _work_for_chief(space: Space, settings: SearchSettings, ledger: Ledger, role: str) -> None:
    if not (ledger.folder / SEARCH_FILE).exists():
        note(f"Waiting for the chief to start the search in {ledger.folder}, which all machines must share.")
    while not (ledger.folder / SEARCH_FILE).exists():
        time.sleep(POLL_SECONDS)
    home = ledger.folder / ".workers" / Path(role).name
    with locked(home), _prepared(space, settings, ledger.folder, home) as (space, cache):
        _resumed(space, settings, ledger)
        oracle = LedgerOracle(Strategy(space.points, settings, ledger), ledger)
        run_workers(oracle, Launcher(space, ledger, cache), settings.workers, role)
