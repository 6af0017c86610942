"""Scores where lower is better, that are no shares, or that are below zero."""

import keras_tuner
import numpy as np
import pytest

import keras_resnet as kr
from keras_resnet.cli.tune import print_search
from keras_resnet.config.search import TrialResult
from keras_resnet.reports.search_report import SearchReport
from keras_resnet.search import ranking
from keras_resnet.search.results import TrialSpec
from keras_resnet.tasks import TASKS, Classify
from keras_resnet.tasks.metrics import Metric, by_key
from tests.helpers import stripes
from tests.search.test_strategy import GRID, Simulated, deeper_is_better
from tests.search.test_tune import SETTINGS


class Numbers:
    name, metric = "numbers", "mae"
    metrics = by_key(Metric("mae", "MAE", -1, is_share=False), Metric("r2", "R²", is_share=False))

    def resampled(self, answers, targets, counts, metric):
        with np.errstate(all="ignore"):
            weights = counts / counts.sum(1, keepdims=True)
            variance = weights @ targets**2 - (weights @ targets) ** 2
            errors = answers - targets
            return weights @ np.abs(errors) if metric == "mae" else 1 - weights @ errors**2 / variance


@pytest.mark.parametrize(("metric", "unit"), [("mae", 2300), ("mae", 4e-7), ("r2", 1)])
def test_the_smallest_error_wins_and_is_shown_in_its_own_units(tmp_path, metric, unit):
    generator, search = np.random.default_rng(0), Simulated(tmp_path, Numbers, metric, depths="8,14,20", shortcuts="A")
    # The errors are larger than the targets' spread, so R² is below zero.
    targets, noise = 0.5 * unit * generator.normal(size=200), unit * generator.normal(size=(3, 200))
    noise *= unit / np.abs(noise).mean(1, keepdims=True)
    for depth, errors in zip((8, 14, 20), noise * [[2], [1], [1.03]], strict=True):
        own = ranking.resample(Numbers(), metric, targets + errors, targets)
        result = TrialResult(val_score=own.score, val_interval=(min(own.drawn), max(own.drawn)), resampled={200: own})
        result.write(search.store.result_file(TrialSpec(f"d{depth}-A")))
    result = search.summary()
    best, worst, sign = result["best"], result["trials"][0]["against_winner"], Numbers.metrics[metric].sign
    assert (best["name"], best["tied_with"]) == ("d14-A", ["d20-A"]) and worst["p_value"] < 1e-4
    picked, corrected = best[f"val_{metric}"], best[f"corrected_{metric}"]
    assert picked == pytest.approx(unit) if metric == "mae" else picked < -3
    assert 0 < sign * (picked - corrected) < 0.15 * abs(picked) and sign * worst["difference"] < 0

    report = SearchReport(result, Numbers, metric)
    assert [row["name"] for row in report.pareto_front()] == ["d8-A", "d14-A"]
    (winner,) = (line for line in report.trade_off().axes[0].lines if line.get_label() == "winner")
    assert list(winner.get_ydata()) == [picked]
    headings, rows = report.table(result["trials"])
    shown = [
        best["reason"],
        *(cell for row in rows for cell in row if cell),
        *(s.value for s in report.winners_scores()),
    ]
    assert not any("%" in text or "points" in text for text in shown)
    if unit == 2300:
        assert rows[0][headings.index("against the winner")] == "worse, +2,300"
        assert "best MAE on 200 validation images: 2,300 against 2,369" in best["reason"]


def test_samples_without_a_score_fail_no_trial():
    found = ranking.resample(Numbers(), "r2", np.array([1.0, 3, 2]), np.array([1.0, 2, 3]))
    assert found.score == pytest.approx(0) and np.isfinite(found.drawn + found.left_out).all()


def test_halving_and_repeats_keep_the_smallest_errors(tmp_path):
    search = Simulated(tmp_path, Numbers, "mae", **GRID, strategy="halving", repeats=2, finalists=1)
    done, result = search.run(lambda *trial: 2300 / deeper_is_better(*trial))
    assert [spec.point for spec in done if spec.percent == 100] == ["d20-B", "d20-A", "d20-B"]
    assert result["best"]["name"] == "d20-B"


class Costly(Classify):
    """Each mistake costs 2,300."""

    metrics = by_key(*Classify.metrics.values(), Metric("cost", "cost", -1, is_share=False))

    def resampled(self, answers, targets, counts, metric):
        scores = super().resampled(answers, targets, counts, "top1" if metric == "cost" else metric)
        return 2300 * (1 - scores) if metric == "cost" else scores

    def score(self, answers, targets, groups=None):
        scores = Classify(self.class_names).score(answers, targets, groups)
        low, high = (2300 * (1 - end) for end in reversed(scores["top1_interval"]))
        return scores | {"cost": 2300 * (1 - scores["top1"]), "cost_interval": [low, high]}


def test_a_whole_search_ranks_by_a_cost(tmp_path, monkeypatch, capsys, in_process):
    monkeypatch.setitem(TASKS, "classify", Costly)
    options = SETTINGS | {
        "shortcuts": "A",
        "learning_rates": "1e-9,0.08",
        "head_start": False,
        "checkpoint_seconds": 60,
    }
    search = kr.tune(stripes(200), tmp_path, metric="cost", **options)
    idle, trained = search.trials
    assert search.best["name"] == trained["name"] and trained["val_cost"] < 200 and idle["val_cost"] > 800
    assert not idle["against_winner"]["tied"]
    print_search(search)
    cost = Costly.metrics["cost"].format(idle["val_cost"])
    assert all(cost in text for text in (capsys.readouterr().out, search._repr_html_()))
    assert f"<td>{cost}</td>" in (tmp_path / "report.html").read_text()
    oracle = kr.load_tuner(search).oracle
    assert oracle.objective == keras_tuner.Objective("val_cost", "min")
    assert oracle.get_best_trials()[0].metrics.get_direction("val_cost") == "min"


def test_bayesian_search_homes_in_and_never_repeats(tmp_path):
    space = {"depths": list(range(8, 100, 6)), "shortcuts": "A", "learning_rates": "0.001,0.003,0.01,0.03,0.1"}

    def valley(values, spec):
        return 2300 + 1000 * (((values["depth"] - 62) / 100) ** 2 + abs(values["learning_rate"] - 0.03))

    done, result = Simulated(tmp_path, Numbers, "mae", **space, strategy="bayesian", max_trials=16).run(valley)
    assert len(done) == len(set(done)) == 16 and result["best"]["val_mae"] < 2305


def test_a_stock_tuner_gets_the_tasks_own_loss_and_metrics(monkeypatch):
    monkeypatch.setattr(Classify, "compile_arguments", lambda _: {"loss": "mse", "metrics": ["mae"]})
    hypermodel, hp = kr.ResNetHyperModel((8, 8, 1), 2, depths=[8], width=0.125), keras_tuner.HyperParameters()
    # Two columns of numbers are no one-hot labels.
    model, images = hypermodel.build(hp), stripes(4)[0]
    history = hypermodel.fit(hp, model, images, np.full((4, 2), 2300.0), verbose=0).history
    assert model.loss == "mse" and history["mae"] == [pytest.approx(2299.5)]
