"""Real searches, with real processes killed."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from keras_tuner.engine.trial import Trial
from PIL import Image

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.config.search import Cost, SearchRecord, TrialResult
from keras_resnet.files import LOCK
from keras_resnet.runs import Run
from keras_resnet.runtime.forkserver import ForkServer
from keras_resnet.search import trial, workers
from keras_resnet.search.results import SearchStore, TrialSpec
from keras_resnet.training.history import read_history
from tests.helpers import finish, saved_step, start, stripes_file, wait_until, weights_of

SETTINGS = {"stages": "1", "width": 0.125, "epochs": 2, "batch_size": 4, "checkpoint_seconds": 0}
FLAGS = [text for name, value in SETTINGS.items() for text in (f"--{name.replace('_', '-')}", value)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return stripes_file(tmp_path_factory.mktemp("search") / "data.npz", 1000)


def kill(process):
    process.kill()
    return process.communicate()[1]


def test_halving_survives_a_kill_and_its_winner_is_an_unbroken_run(data, tmp_path, capsys, in_process):
    out, base = tmp_path / "search", tmp_path / "served"
    command = ["tune", data, "--out", out, "--shortcuts", "A,none", "--strategy", "halving", *FLAGS, "--json"]
    killed = start(*command)
    wait_until(lambda: saved_step(out / "trials/none-w0.125") > 2, killed)
    log = kill(killed)
    assert kr.load_tuner(out).get_best_hyperparameters()[0].values == {"shortcut": "A", "width": 0.125}
    assert main(list(map(str, [*command, "--export", base]))) == 0
    output, errors = capsys.readouterr()

    result = json.loads(output)
    assert sorted(row["status"] for row in result["trials"]) == ["completed", "stopped"]
    assert "Trial A-w0.125, to 25%" not in errors and (log + errors).count("Epoch 2/2") == 1
    whole = kr.train(data, tmp_path / "whole", shortcut=result["best"]["shortcut"], **SETTINGS)
    np.testing.assert_array_equal(weights_of(out), weights_of(whole))
    assert result["best"]["test_top1"] == kr.evaluate(base, data)["top1"]
    assert not any("test_top1" in path.read_text() for path in out.glob("trials/*/run.json"))
    assert (out / "report.html").read_text().count("data:image/png") == 2
    saved = Trial.load(str(out / f"tuner/trial_{result['best']['name']}/trial.json"))
    assert (saved.status, saved.score) == ("COMPLETED", result["best"]["val_top1"])

    same = {"shortcuts": "A,none", "strategy": "halving", **SETTINGS}
    assert kr.tune(data, out, export=base, **same).result == result
    with pytest.raises(kr.UserError, match="epochs was 2 and is now 3"):
        kr.tune(data, out, **same | {"epochs": 3})


def test_trials_fail_alone_and_a_killed_worker_loses_nothing(data, tmp_path, capfd):
    def process_of(name):
        """The one that holds the trial's lock."""
        for child in psutil.Process().children(recursive=True):
            # Another trial may end while the children are listed.
            with suppress(psutil.Error):
                if str(tmp_path / "trials" / f"A-w0.125-{name}" / LOCK) in [file.path for file in child.open_files()]:
                    return child
        return None

    def kill_trials():
        searching = SimpleNamespace(poll=lambda: (tmp_path / "best").exists() or None)
        wait_until(lambda: saved_step(tmp_path / "trials/A-w0.125-lr0.1") > 2, searching)
        process_of("lr0.1").kill()
        for _ in range(3):
            doomed = wait_until(lambda: process_of("lr0.2"), searching)
            doomed.kill()
            wait_until(lambda doomed=doomed: not doomed.is_running(), searching)

    options = {"shortcuts": "A", "learning_rates": "0.1,1e30,0.2", "recipe": "paper", "workers": 2}
    before = set(psutil.Process().children())
    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill_trials)
        search = kr.tune(data, tmp_path, **options, **SETTINGS)
        killing.result()
    good, diverged, crashed = search.trials
    assert (good["status"], search.best["name"]) == ("completed", good["name"]) and "Resuming" in capfd.readouterr().err
    assert set(psutil.Process().children()) <= before
    assert "diverged" in diverged["cause"] and "out of memory" in crashed["cause"]
    assert [row["epoch"] for row in read_history(tmp_path / "trials" / good["name"])] == [1, 2]


def test_a_cluster_outlives_a_dead_worker_and_a_dead_chief(data, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def join(role):
        command = ["tune", data, "--out", tmp_path, "--shortcuts", "A,none", *FLAGS, "--json"]
        return start(*command, KERASTUNER_TUNER_ID=role, KERASTUNER_ORACLE_PORT=str(port))

    processes = [chief, doomed] = [join("chief"), join("tuner0")]
    try:
        wait_until(lambda: saved_step(tmp_path / "trials/A-w0.125") > 2, doomed)
        listening = [each.laddr.ip for each in psutil.Process(chief.pid).net_connections() if each.status == "LISTEN"]
        assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"]
        chief.kill()
        log = kill(doomed)
        processes.append(join("tuner1"))
        monkeypatch.setenv("KERASTUNER_TUNER_ID", "chief")
        monkeypatch.setenv("KERASTUNER_ORACLE_PORT", str(port))
        search = kr.tune(data, tmp_path, shortcuts="A,none", **SETTINGS)
        errors = finish(processes[2])[1]
    finally:
        for process in processes:
            process.kill()
    assert [row["status"] for row in search.trials] == ["completed"] * 2
    assert (log + errors).count("Epoch 2/2") == 2 and "Resuming" in errors


def test_a_search_that_lacked_memory_resumes_and_on_a_gpu_never_trains_in_the_parent(tmp_path, monkeypatch, in_process):
    data, out, called = stripes_file(tmp_path / "data.npz"), tmp_path / "search", []
    with monkeypatch.context() as full:
        full.setattr(ForkServer, "run", lambda *_, **__: -9)
        with pytest.raises(kr.UserError, match="out of memory"):
            kr.tune(data, out, shortcuts="A", final_epochs=1, **SETTINGS)
    monkeypatch.setattr(workers, "find_gpus", lambda: ["a card"])
    monkeypatch.setattr(trial, "main", lambda *given, main=trial.main: called.append(given[1]) or main(*given))
    # A trial that was killed before its run began leaves the features that it had copied.
    (out / "trials/A-w0.125/checkpoints").mkdir(parents=True)
    (out / "trials/A-w0.125/checkpoints/head.safetensors").touch()
    search = kr.tune(data, out, shortcuts="A", final_epochs=1, **SETTINGS)
    assert search.best["test_top1"] is not None and Run.open(search).record.settings.recipe.epochs == 1
    assert called == ["measure", "train", "try_to_finish"]


def test_only_transient_failures_are_forgotten_and_workers_see_that(tmp_path):
    worker, specs = SearchStore(tmp_path, None, None, None), [TrialSpec("full"), TrialSpec("diverged")]
    for spec in specs:
        TrialResult(failure=spec.point, transient=spec.point == "full").write(worker.result_file(spec))
    Cost(parameters=1).write(tmp_path / "costs/d8.json")
    assert all(map(worker.result, specs))
    SearchStore(tmp_path, None, None, None).forget_transient_failures()
    assert [bool(worker.result(spec)) for spec in specs] == [False, True] and (tmp_path / "costs/d8.json").exists()


def test_a_dry_run_estimates_the_trials_and_writes_nothing(data, tmp_path, in_process):
    search = kr.tune(data, tmp_path / "search", dry_run=True, shortcuts="A,C", max_params=1300, **SETTINGS)
    assert [(row["status"], row["parameters"]) for row in search.trials] == [("planned", 1290), ("ruled_out", 1370)]
    assert search.result["estimated_seconds"] > 0 and not search.folder.exists()


def test_the_time_budget_stops_a_long_trial(data, tmp_path, monkeypatch):
    # An hour passes as soon as the trial has saved a step.
    saved = tmp_path / "trials/A-w0.125/checkpoints/training.safetensors"
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600 * saved.exists())
    with pytest.raises(kr.UserError, match="time budget ran out"):
        kr.tune(data, tmp_path, shortcuts="A", time_budget=30, **SETTINGS | {"epochs": 100_000})


def test_a_search_on_few_photos_ranks_weights_and_sizes_out_of_fold(photos, hub, tmp_path, in_process):
    names = ["timm/resnet18.a1_in1k", "timm/resnet18.tv_in1k"]
    for name in names:
        hub(name)
    search = kr.tune(photos, tmp_path, weights=",".join(names), sizes="48,64", max_trials=3, repeats=2)
    tried, images = search.trials[:3], len(list((photos / "Train").rglob("*.jpg")))
    plans = [Run.open(tmp_path / "trials" / row["name"]).record.settings for row in tried]
    assert [(plan.weights, plan.preprocessing.side, plan.preprocessing.interpolation) for plan in plans] == [
        (names[0], 48, "bicubic"),
        (names[0], 64, "bicubic"),
        (names[1], 48, "bilinear"),
    ]
    assert {(row["out_of_fold"], row["val_images"], len(row["val_top1_by_seed"])) for row in tried} == {
        (True, images, 1)
    }
    assert search.best["test_top1"] == kr.evaluate(search, photos)["top1"]
    assert kr.load_tuner(tmp_path).get_best_hyperparameters()[0]["size"] == search.best["size"]
    page = (tmp_path / "report.html").read_text()
    assert 'href="best/report.html"' in page and (tmp_path / "best/report.html").exists()
    card = search._repr_html_()
    assert f"won by {search.best['name']}" in card and card.count("completed") == 3 and card.count("not tried") == 1
    assert "picked as the best of 3" in page and search.best["reason"] in page


def test_a_search_on_photos_fine_tunes_and_trains_its_winner_for_longer(photos, hub, tmp_path, in_process):
    hub("timm/resnet18.a1_in1k")
    search = kr.tune(photos, tmp_path, depths="18", size=32, epochs=1, final_epochs=2)
    trial, winner = (Run.open(tmp_path / name).record.settings for name in ("trials/d18-B", "best"))
    assert (trial.weights, trial.recipe.epochs, winner.recipe.epochs) == ("timm/resnet18.a1_in1k", 1, 2)
    assert (
        len(read_history(tmp_path / "best")) >= 3
        and search.best["test_top1"] == kr.evaluate(search, photos)["top1"] > 0.7
    )


def test_an_imbalanced_search_ranks_by_balanced_accuracy_and_counts_groups(tmp_path, in_process):
    rng, rows = np.random.default_rng(0), ["image,label,patient"]
    for number in range(120):
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{'ill' if number < 24 else 'well'},p{number // 3}")
    (tmp_path / "list.csv").write_text("\n".join(rows))
    options = SETTINGS | {"weights": "none", "epochs": 1, "group_column": "patient", "val_fraction": 0.25}
    search = kr.tune(tmp_path / "list.csv", tmp_path / "search", shortcuts="A,none", **options)
    best, (other,) = search.best, (row for row in search.trials if "against_winner" in row)
    assert search.result["metric"] == Run.open(search).metrics["metric"] == "balanced_accuracy"
    assert best["val_balanced_accuracy"] >= other["val_balanced_accuracy"] and "corrected_balanced_accuracy" in best
    assert best["val_top1"] == Run.open(search).metrics["val_top1"] and best["val_majority"] == pytest.approx(
        0.8, abs=0.1
    )
    assert 3 * other["against_winner"]["groups"] == other["against_winner"]["images"] == 3 * best["val_groups"]
    assert kr.load_tuner(search).oracle.objective.name == "val_balanced_accuracy"

    # A search that began before format version 4 recorded no metric.
    record = SearchRecord.read(search.folder / "search.json").replace(metric=None, status="running", result=None)
    record.write(tmp_path / "older/search.json")
    older = kr.tune(tmp_path / "list.csv", tmp_path / "older", shortcuts="A,none", **options)
    (test,) = (row["against_winner"] for row in older.trials if "against_winner" in row)
    assert older.result["metric"] == "top1" and test["groups"] == test["images"]
    assert test["only_winner_right"] - test["only_this_right"] == round(-test["difference"] * test["images"])
    assert len(TrialResult.read(tmp_path / "older/outcomes/A-w0.125_0_100.json").hits) == test["images"]
