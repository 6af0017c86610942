"""Why a winner won, which trials tie with it, and what it can be expected to score."""

import numpy as np
import pytest
from scipy import stats

from keras_resnet.config.search import TrialResult
from keras_resnet.reports.search_report import SearchReport
from keras_resnet.search import ranking
from keras_resnet.search.results import TrialSpec
from keras_resnet.tasks import Classify, MultiLabel
from tests.search.test_strategy import Simulated


def verdict(folder, hits, losses=None):
    search = Simulated(folder, depths=list(hits), shortcuts="A")
    for depth, own in hits.items():
        scores = {"val_score": own.count("1") / len(own), "val_loss": (losses or {}).get(depth, 1)}
        TrialResult(hits=own, out_of_fold=len(own) > 20, **scores).write(
            search.store.result_file(TrialSpec(f"d{depth}-A"))
        )
    return search.summary()


def test_a_tie_is_broken_by_loss_and_says_so(tmp_path):
    result = verdict(tmp_path, {8: "01" + "1" * 98, 14: "10" + "1" * 98, 20: "0" * 30 + "1" * 70}, {14: 0.5})
    best = result["best"]
    assert (best["name"], best["tied_with"]) == ("d14-A", ["d8-A"])
    assert "ties with d8-A at 99.0%" in best["reason"] and "lowest loss: 0.5000 against 1.0000" in best["reason"]
    assert "can't be told from d8-A" in result["notes"][0] and "8 ms an image against 14" in result["notes"][0]
    lines = SearchReport(result, Classify, "top1").trade_off().axes[0].lines
    assert {line.get_label(): list(line.get_xdata()) for line in lines[1:]} == {
        "winner": [14],
        "can't be told from the winner": [8],
        "worse, by a paired test": [20],
    }


def test_a_tie_with_a_dearer_network_is_named_too(tmp_path):
    result = verdict(tmp_path, {8: "1" * 100, 14: "0" * 4 + "1" * 96})
    assert (result["best"]["tied_with"], result["best"]["cheaper_and_as_good"]) == (["d14-A"], [])
    assert result["trials"][1]["against_winner"]["p_value"] == pytest.approx(
        stats.binomtest(4, 4, 0.5, "greater").pvalue
    )


@pytest.mark.parametrize(("held_out", "winner"), [("1" * 19 + "0", "d8-A"), ("1" * 20, "d14-A")])
def test_scores_on_different_images_meet_on_those_they_share(tmp_path, held_out, winner):
    best = verdict(tmp_path, {8: "0" + "1" * 19 + "10" * 40, 14: held_out})["best"]
    assert best["name"] == winner and "Of the 20 that they share" in best["reason"]


def test_among_equal_candidates_none_is_called_best_and_the_corrected_score_is_not_flattered():
    generator, picked, corrected, separated = np.random.default_rng(0), [], [], 0
    for _ in range(40):
        hits = sorted((generator.random((8, 1, 200)) < 0.7).astype(float), key=np.mean, reverse=True)
        picked.append(hits[0].mean())
        trials = [ranking.evidence_of([TrialResult(hits="".join(map(str, own[0].astype(int))))]) for own in hits]
        corrected.append(ranking.corrected(trials, Classify.metrics["top1"]))
        separated += not any(ranking.paired_test(trials[0], rival, 7)["tied"] for rival in trials[1:])
    assert np.mean(picked) > 0.735 and np.mean(corrected) == pytest.approx(0.7, abs=0.012) and not separated


def test_the_picked_score_is_marked_and_never_alone(tmp_path):
    result = verdict(tmp_path, {8: "1" * 90 + "0" * 10, 14: "0" * 11 + "1" * 89})
    expected, picked = SearchReport(result, Classify, "top1").winners_scores()
    assert (picked.value, picked.remark) == ("90.00%", "picked as the best of 2, so optimistic")
    assert float(expected.value.rstrip("%")) < 89


def by_map(generator, targets, skill):
    """A multi-label trial's evidence. No image is wholly right, since every probability is under the threshold."""
    task, noisy = MultiLabel("abc"), skill * targets + generator.normal(size=targets.shape)
    return ranking.resample(task, "map", 0.4 * stats.norm.cdf(noisy / 3), targets)


def test_trials_that_map_ranks_are_told_apart_by_map(tmp_path):
    generator, search = (
        np.random.default_rng(0),
        Simulated(tmp_path, MultiLabel, "map", depths=[8, 14, 20], shortcuts="A"),
    )
    targets = (generator.random((150, 3)) < 0.4).astype(float)
    found = {depth: by_map(generator, targets, skill) for depth, skill in ((8, 1.45), (14, 1.5), (20, 0.3))}
    for depth, own in found.items():
        result = TrialResult(val_score=own.score, hits="0" * 150, val_loss=None, resampled={150: own})
        result.write(search.store.result_file(TrialSpec(f"d{depth}-A")))
    result = search.summary()
    best, worst = result["best"], result["trials"][2]["against_winner"]
    assert {best["name"], *best["tied_with"]} == {"d8-A", "d14-A"} and best["val_images"] == 150
    assert worst["difference"] == pytest.approx(found[20].score - best["val_map"]) and worst["p_value"] < 1e-4
    assert min(found[8].score, found[14].score) - 0.02 < best["corrected_map"] < best["val_map"]


def test_among_equal_trials_the_test_of_map_holds_its_level_and_the_corrected_map_is_not_flattered():
    generator, means, picked, corrected, p_values = np.random.default_rng(0), [], [], [], []
    for _ in range(40):
        targets = (generator.random((80, 3)) < 0.4).astype(float)
        trials = [{80: [by_map(generator, targets, 1)]} for _ in range(6)]
        scores = [trial[80][0].score for trial in trials]
        means.append(np.mean(scores))
        picked.append(max(scores))
        corrected.append(ranking.corrected(trials, MultiLabel.metrics["map"]))
        p_values += [ranking.paired_test(*trials[n : n + 2], 1)["p_value"] for n in (0, 2, 4)]
    assert np.mean(picked) > np.mean(means) + 0.03 and np.mean(corrected) == pytest.approx(np.mean(means), abs=0.012)
    assert stats.kstest(p_values, "uniform").pvalue > 0.05
