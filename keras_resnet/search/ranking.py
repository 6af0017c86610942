"""Tell models apart by a paired bootstrap of the groups of images, choose a search's winner, and say why it won.

All models are scored on the same bootstrap samples, so only the scores need to be kept.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy import stats

from keras_resnet.config.search import Resampled, TrialResult
from keras_resnet.errors import UserError
from keras_resnet.left_out import some_of
from keras_resnet.reports.search_report import corrected_key, gap
from keras_resnet.search.results import Row, SearchStore
from keras_resnet.search.space import Point
from keras_resnet.tasks import Classify, Task
from keras_resnet.tasks.metrics import Bootstrap, Groups, Metric, group_numbers

SIGNIFICANCE = 0.05
RESAMPLES, SIGN_FLIPS = 100, 20_000
# A sentence names at most this many trials.
NAMED = 8
# A model's scores for each seed, by the number of images. There can be two numbers: the held-out images come first,
# and a trial that was scored out of fold has the training images after them.
Evidence = dict[int, list[Resampled]]


def resample(task: Task, metric: str, answers: np.ndarray, targets: np.ndarray, groups: Groups = None) -> Resampled:
    numbers = group_numbers(groups, len(targets))
    bootstrap = Bootstrap(numbers, RESAMPLES)
    credits = task.credits(answers, targets, metric) if isinstance(task, Classify) else None
    scores = task.resampled(answers, targets, np.vstack([bootstrap.counts, bootstrap.counts[1:] == 0]), metric)
    # A few images may have no score, as one number has no R². In float32, equal scores stay equal after rounding.
    sampled = np.where(np.isfinite(scores), scores, scores[0])[1:].astype(np.float32).tolist()
    return Resampled(
        score=float(scores[0]),
        sign=task.metrics[metric].sign,
        drawn=sampled[:RESAMPLES],
        left_out=sampled[RESAMPLES:],
        groups=bootstrap.groups,
        credits=[] if credits is None else np.bincount(numbers, credits).tolist(),
    )


def evidence_of(results: Sequence[TrialResult], lengths: Collection[int] = ()) -> Evidence:
    """From a trial's seeds. `lengths` are the numbers of images that its rivals were scored on."""
    seeds = [result.resampled or _from_hits(result.hits, lengths) for result in results]
    return {count: [seed[count] for seed in seeds] for count in set.intersection(*map(set, seeds))}


def _from_hits(hits: str, lengths: Collection[int]) -> dict[int, Resampled]:
    """Accuracy is the same as if every image were of the class "right"."""
    task, answers = Classify(("wrong", "right")), np.eye(2)[list(map(int, hits))]
    counts = {min(length, len(hits)) for length in (*lengths, len(hits))}
    return {count: resample(task, "top1", answers[:count], np.eye(2)[[1] * count]) for count in counts}


def _on_shared_images(candidates: Sequence[Evidence]) -> tuple[int, list[list[Resampled]]]:
    count = max(set.intersection(*map(set, candidates)))
    return count, [each[count] for each in candidates]


def _means(sides: Sequence[Sequence[Resampled]], field: str) -> list[Any]:
    """For each model, the mean of a field over its seeds."""
    return [np.mean([getattr(seed, field) for seed in seeds], 0) for seeds in sides]


def paired_test(winner: Evidence, rival: Evidence, rivals: int) -> dict[str, Any]:
    """Whether the winner is better than one of its `rivals`, by more than the choice of groups and seeds explains."""
    images, sides = _on_shared_images([winner, rival])
    (own, other), groups, sign = _means(sides, "score"), sides[0][0].groups or images, sides[0][0].sign
    between_seeds = sum(np.var([seed.score for seed in seeds], ddof=1) / len(seeds) for seeds in sides if seeds[1:])
    # A bootstrap understates the spread of few groups, and of one it knows nothing.
    error = math.sqrt(np.subtract(*_means(sides, "drawn")).var() * groups / max(1, groups - 1) + between_seeds)
    p_value = float(stats.t.sf(sign * (own - other) / (error or 1e-12), groups - 1)) if groups > 1 else 0.5
    credits = _means(sides, "credits")
    if len(credits[0]) == len(credits[1]) > 0:
        # This test holds where few groups differ, and it is exact. Only the other takes in the spread between seeds.
        exact = _sign_flip_test(sign * (credits[0] - credits[1]))
        p_value = max(exact, p_value) if between_seeds else exact
    # The best of many beats some by luck, so the rivals share the level.
    tied = p_value >= SIGNIFICANCE / max(2, rivals)
    return {"images": images, "groups": groups, "difference": float(other - own), "p_value": p_value, "tied": tied}


def _sign_flip_test(gains: np.ndarray) -> float:
    """How often the groups' gains would add up to as much if each had a random sign. With equal sizes, McNemar's."""
    gains = gains[np.abs(gains) > 1e-12]
    sizes, counts = np.unique(np.abs(gains).round(12), return_counts=True)
    if len(sizes) < 2:
        return float(stats.binom.sf((gains > 0).sum() - 1, len(gains), 0.5))
    rng, sums = np.random.default_rng(0), np.zeros(SIGN_FLIPS)
    for size, count in zip(sizes, counts, strict=True):
        sums += size * (2 * rng.binomial(count, 0.5, SIGN_FLIPS) - count)
    return float(1 + (sums >= gains.sum() - 1e-8).sum()) / (1 + SIGN_FLIPS)


def only_right(first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
    """From each image's hits: on how many the first does better, and on how many the second."""
    return int((first > second).sum()), int((second > first).sum())


def corrected(candidates: Sequence[Evidence], metric: Metric) -> float:
    """What picking the best achieves on new images: pick on a bootstrap sample, and score on the groups left out."""
    sides = _on_shared_images(candidates)[1]
    scores, drawn, left_out = (np.array(_means(sides, field)) for field in ("score", "drawn", "left_out"))
    # Average precision comes out higher on fewer images. Each trial's mean is put back at its score on all of them.
    left_out += scores[:, None] - left_out.mean(1, keepdims=True)
    picked = metric.sign * drawn == (metric.sign * drawn).max(0)
    expected = np.average(left_out, axis=0, weights=picked).mean()
    return float(expected.clip(0, 1) if metric.is_share else expected)


def summarise(points: Sequence[Point], store: SearchStore) -> dict[str, Any]:
    """A search's result: the table, the winner with the trials that can't be told from it, and notes."""
    rows, metric = [store.row(point) for point in points], store.metric
    out_of_time = store.read().deadline and any(row["status"] in ("out_of_time", "not_tried") for row in rows)
    if not (scored := store.ranked(rows)):
        causes = ["the time budget ran out; run the command again to go on"] if out_of_time else []
        causes += [f"{row['name']}: {row['cause']}" for row in rows if "cause" in row]
        raise UserError(f"No trial gave a model. {' | '.join(causes[:6])}")

    furthest = [row for row in scored if row["percent_trained"] == scored[0]["percent_trained"]]
    results = {row["name"]: store.furthest_results(row["name"])[1] for row in furthest}
    lengths = {len(result.hits) for each in results.values() for result in each}
    evidence = {name: evidence_of(each, lengths) for name, each in results.items()}
    best = _choose(furthest, evidence, store)
    rivals = [row for row in furthest if row is not best]
    for row in rivals:
        test = row["against_winner"] = paired_test(evidence[best["name"]], evidence[row["name"]], len(rivals))
        if metric.key == "top1":
            hits = (_mean_hits(results[each["name"]])[: test["images"]] for each in (best, row))
            test["only_winner_right"], test["only_this_right"] = only_right(*hits)
    tied = [row for row in rivals if row["against_winner"]["tied"]]
    cheaper = sorted((r for r in tied if r["multiply_adds"] < best["multiply_adds"]), key=lambda r: r["multiply_adds"])
    comparable = [evidence[row["name"]] for row in furthest if row["val_images"] >= best["val_images"]]
    verdict = {
        "reason": _reason(best, rivals, len(scored), store),
        "tied_with": [row["name"] for row in tied],
        "cheaper_and_as_good": [row["name"] for row in cheaper],
        "picked_from": len(scored),
        corrected_key(metric): corrected(comparable, metric) if len(comparable) > 1 else None,
    }

    notes = [_tie_note(best, tied, cheaper)] if tied else []
    if len({row["pretrained"] for row in scored}) > 1:
        scratch = _names([row for row in scored if not row["pretrained"]])
        notes.append(f"{scratch} trained from scratch, against pretrained networks.")
    if out_of_time:
        notes.append("Not every point was tried to its end within the time budget.")
    return {"task": store.task.name, "metric": metric.key, "trials": rows, "best": best | verdict, "notes": notes}


def _mean_hits(results: Sequence[TrialResult]) -> np.ndarray:
    """For each image, the share of the seeds that get it right."""
    images = min(len(result.hits) for result in results)
    return np.array([list(result.hits[:images]) for result in results], float).mean(0)


def _choose(furthest: Sequence[Row], evidence: dict[str, Evidence], store: SearchStore) -> Row:
    """Scores on different images don't compare, so the best of each kind meet on the images that they share."""
    seeds = len(furthest[0][f"{store.key}_by_seed"])
    leaders = {row["val_images"]: row for row in reversed(furthest) if len(row[f"{store.key}_by_seed"]) == seeds}
    finalists = [leaders[count] for count in sorted(leaders, reverse=True)]
    scores = _means(_on_shared_images([evidence[row["name"]] for row in finalists])[1], "score")
    return finalists[int(np.argmax(store.metric.sign * np.array(scores)))]


def _reason(best: Row, rivals: Sequence[Row], scored: int, store: SearchStore) -> str:
    key, metric = store.key, store.metric
    name, seeds, score = best["name"], len(best[f"{key}_by_seed"]), metric.format(best[key], 1)
    if not rivals:
        return f"{name} is the only trial " + ("with a score." if scored == 1 else "that was trained this far.")
    images = f"{best['val_images']:,} " + ("images, out of fold" if best["out_of_fold"] else "validation images")
    images += f", in {best['val_groups']:,} groups" if best.get("val_groups", math.inf) < best["val_images"] else ""
    images += f", as the mean of {seeds} seeds" if seeds > 1 else ""
    peers = [row for row in rivals if len(row[f"{key}_by_seed"]) == seeds]
    alike = [row for row in peers if row["val_images"] == best["val_images"]]
    sentences = []
    if equal := [row for row in alike if row[key] == best[key]]:
        loss, next_loss = best["val_loss"] or 0, equal[0]["val_loss"] or 0
        why = f"has the lowest loss: {loss:.4f} against {next_loss:.4f}" if loss < next_loss else "is listed first"
        sentences.append(f"{name} ties with {_names(equal)} at {score} on {images}, and wins because it {why}.")
    elif alike:
        second = f"{metric.format(alike[0][key], 1)} for {alike[0]['name']}"
        sentences.append(f"{name} has the best {metric} on {images}: {score} against {second}.")
    elif not peers:
        sentences.append(f"{name} is the only trial that was scored on {seeds} seeds.")
    if other := next((row for row in peers if row not in alike), None):
        test = other["against_winner"]
        lead = (
            f"On the {test['images']:,} that they share, {name} leads by {gap(metric, abs(test['difference']))}."
            if "only_this_right" not in test
            else f"Of the {test['images']:,} that they share, {name} alone gets {test['only_winner_right']} right, "
            f"and {other['name']} alone {test['only_this_right']}."
        )
        sentences.append(f"{other['name']} was scored on other images. {lead}")
    if not any(row["against_winner"]["tied"] for row in rivals):
        sentences.append("A paired test on the same images tells it from every other trial that got as far.")
    return " ".join(sentences)


def _tie_note(best: Row, tied: Sequence[Row], cheaper: Sequence[Row]) -> str:
    text = f"By a paired test on the same images, {best['name']} can't be told from {_names(tied)}."
    if not cheaper:
        return f"{text} None of them is cheaper."
    times = f"{cheaper[0]['latency_ms']:.3g} ms an image against {best['latency_ms']:.3g}"
    return f"{text} The one with the fewest multiply-adds, {cheaper[0]['name']}, takes {times}."


def _names(rows: Sequence[Row]) -> str:
    return some_of([row["name"] for row in rows], NAMED)
