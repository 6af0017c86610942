"""The choice of trials and of the winner, on results that the tests make up."""

from dataclasses import replace

import keras_tuner
import pytest

from keras_resnet import UserError
from keras_resnet.config.search import Cost, Resampled, SearchRecord, SearchSettings, TrialResult
from keras_resnet.data.sources import open_data
from keras_resnet.files import locked
from keras_resnet.reports.search_report import SearchReport
from keras_resnet.search import oracle
from keras_resnet.search.ranking import summarise
from keras_resnet.search.results import SearchStore, TrialSpec
from keras_resnet.search.space import make_space
from keras_resnet.tasks import Classify
from tests.helpers import stripes

GRID = {"depths": "8,14,20", "shortcuts": "A,B,C,none"}


class Simulated:
    def __init__(self, folder, task=Classify, ranking="top1", **settings):
        self.store = SearchStore(folder, SearchSettings.of(settings), task, task.metrics[ranking])
        self.points = {point.name: point for point in make_space(self.store.settings, open_data(stripes())).points}
        self.store.write(SearchRecord(settings={}, data={}, versions={}))
        for point in self.points.values():
            depth = point.values["depth"]
            Cost(parameters=1000 * depth, multiply_adds=depth, latency_ms=depth).write(self.store.cost_file(point))

    def oracle(self):
        return oracle.SearchOracle(replace(self.store, _cache={}), [*self.points.values()])

    def summary(self):
        return summarise([*self.points.values()], self.store)

    def run(self, score):
        """With a new oracle for each trial, as if the search were killed after each."""
        done = []
        while due := self.oracle().due():
            found = score(self.points[due[0].point].values, due[0])
            result = TrialResult(failure="NaN") if found is None else self.result(found).replace(steps=due[0].percent)
            result.write(self.store.result_file(due[0]))
            done.append(due[0])
        return done, self.summary()

    def result(self, score):
        if self.store.metric.key == "top1":
            return TrialResult(val_score=score, hits=("1" * round(1000 * score)).ljust(1000, "0"))
        same = Resampled(score=score, sign=self.store.metric.sign, drawn=[score] * 2, left_out=[score] * 2)
        return TrialResult(val_score=score, val_interval=(score, score), resampled={1000: same})


def deeper_is_better(values, spec):
    return 0.5 + values["depth"] / 100 + {"A": 0.01, "B": 0.02, "C": 0, "none": -0.1}[values["shortcut"]]


def test_a_grid_does_each_distinct_network_once(tmp_path):
    done, result = Simulated(tmp_path, **GRID, versions="v1,v1.5").run(deeper_is_better)
    assert len(done) == len(set(done)) == 12 and result["best"]["name"] == "d20-B-v1"


def test_halving_finds_the_best_in_under_half_the_steps(tmp_path):
    search = Simulated(tmp_path, **GRID, strategy="halving")
    done, result = search.run(deeper_is_better)
    assert [sum(spec.percent == percent for spec in done) for percent in (25, 50, 100)] == [12, 4, 2]
    assert (result["best"]["name"], sum(row["steps"] for row in result["trials"])) == ("d20-B", 500)
    assert search.oracle().expected_share() == pytest.approx(5 / 12)


def test_random_search_stops_at_its_count(tmp_path):
    done, result = Simulated(tmp_path, **GRID, strategy="random", max_trials=5).run(deeper_is_better)
    assert len(set(done)) == 5 and sum(row["status"] == "not_tried" for row in result["trials"]) == 7


def test_a_random_search_keeps_the_points_that_it_has_begun(tmp_path):
    search = Simulated(tmp_path, **GRID, strategy="random", max_trials=3)
    other = next(name for name in search.points if name not in search.oracle().initial_points())
    search.store.run_folder(other).mkdir(parents=True)
    done, _ = search.run(deeper_is_better)
    assert len(done) == 3 and TrialSpec(other) in done


@pytest.mark.parametrize("limit", [{"max_params": 15_000}, {"max_latency_ms": 15}])
def test_limits_rule_points_out_before_training(tmp_path, limit):
    done, result = Simulated(tmp_path, **GRID, **limit).run(deeper_is_better)
    assert (len(done), result["best"]["name"]) == (8, "d14-B")


def test_repeats_unseat_a_lucky_seed_and_a_failure_never_wins(tmp_path):
    scores = {8: [0.80, 0.80], 14: [0.90, 0.65], 20: [0.95, None], 26: [0.5]}
    search = Simulated(tmp_path, depths=list(scores), shortcuts="A", repeats=2)
    _, result = search.run(lambda values, spec: scores[values["depth"]][spec.repeat])
    assert (result["best"]["name"], result["trials"][2]["status"]) == ("d8-A", "failed")


@pytest.mark.parametrize(("gain", "rivals"), [(0.002, ["d8-A"]), (0.05, [])])
def test_the_result_says_when_a_cheaper_network_is_as_good(tmp_path, gain, rivals):
    _, result = Simulated(tmp_path, depths="8,14", shortcuts="A").run(lambda v, _: 0.8 + gain * (v["depth"] == 14))
    assert (result["best"]["name"], result["best"]["cheaper_and_as_good"]) == ("d14-A", rivals)
    assert len(result["notes"]) == len(rivals)


def test_when_all_fail_the_causes_are_named(tmp_path):
    with pytest.raises(UserError, match="d8-A: NaN"):
        Simulated(tmp_path, depths="8", shortcuts="A,B").run(lambda *_: None)


def test_a_task_is_handed_out_again_only_when_its_worker_is_gone(tmp_path, monkeypatch):
    search = Simulated(tmp_path, depths="8", shortcuts="A")
    chief = search.oracle()
    assert isinstance(chief, keras_tuner.Oracle)
    first = chief.create_trial("one")
    assert (first.hyperparameters.values, chief.create_trial("two").status) == ({"depth": 8, "shortcut": "A"}, "IDLE")
    monkeypatch.setattr(oracle, "GRACE_SECONDS", 0)
    with locked(search.store.claim_folder(TrialSpec("d8-A"))):
        assert chief.create_trial("two").status == "IDLE"
    assert chief.create_trial("two").trial_id == first.trial_id


def test_the_oracle_records_each_trial_as_it_ends(tmp_path):
    search = Simulated(tmp_path, depths="8,14", shortcuts="A")
    chief = search.oracle()
    work = chief.create_trial("one")
    TrialResult(val_score=0.75, hits="1110").write(search.store.result_file(TrialSpec.parse(work.trial_id)))
    assert chief.update_trial(work.trial_id, {"val_top1": 0.75}).score == 0.75
    chief.end_trial(work)
    saved = keras_tuner.engine.trial.Trial.load(str(tmp_path / "tuner/trial_d8-A/trial.json"))
    assert (saved.hyperparameters["depth"], saved.metrics.get_best_value("val_top1")) == (8, 0.75)


def test_photos_search_pretrained_depths_and_say_what_has_no_weights(photos, hub, capsys):
    hub("timm/resnet18.a1_in1k")
    points = make_space(SearchSettings.of({"shortcuts": "A,B"}), open_data(photos)).points
    assert [point.name for point in points if point.pretrained] == ["d18-B", "d34-B", "d50-B"]
    assert "no pretrained weights for d18-A, d34-A, d50-A" in capsys.readouterr().err


def test_the_pareto_front():
    pairs = [(3, 0.9), (1, 0.7), (2, 0.6), (4, 0.9)]
    rows = [{"latency_ms": ms, "val_top1": top1, "percent_trained": 100} for ms, top1 in pairs]
    assert SearchReport({"trials": rows, "best": rows[0]}, Classify, "top1").pareto_front() == [rows[1], rows[0]]


def test_progress_counts_every_round_and_repeat(tmp_path):
    search = Simulated(tmp_path, **GRID, strategy="halving", repeats=2, finalists=2)
    before = search.oracle().progress()
    done, _ = search.run(deeper_is_better)
    assert (before, search.oracle().progress()) == ((0, len(done)), (len(done), len(done)))
