"""Choose the winner, and say why it won and which trials can't be told from it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_resnet.config.search import SearchSettings
from keras_resnet.errors import UserError
from keras_resnet.search import comparison
from keras_resnet.search.results import Row, furthest_results, point_row, ranked
from keras_resnet.search.space import Point
from keras_resnet.search.store import SearchStore

NAMED = 8


def summarise(points: Sequence[Point], settings: SearchSettings, store: SearchStore, key: str) -> dict[str, Any]:
    rows = [point_row(point, settings, store, key) for point in points]
    unfinished = any(row["status"] in ("out_of_time", "not_tried") for row in rows)
    scored = ranked(rows, key)
    if not scored:
        causes = [f"{row['name']}: {row['cause']}" for row in rows if "cause" in row]
        if unfinished and settings.time_budget:
            causes.insert(0, "the time budget ran out; run the command again to go on")
        raise UserError(f"No trial gave a model. {' | '.join(causes[:6])}")

    furthest = [row for row in scored if row["percent_trained"] == scored[0]["percent_trained"]]
    results = {row["name"]: furthest_results(row["name"], settings, store)[1] for row in furthest}
    lengths = {len(result.hits) for each in results.values() for result in each}
    evidence = {name: comparison.evidence(each, lengths) for name, each in results.items()}
    best = _choose(furthest, evidence, key)
    own, rivals = evidence[best["name"]], [row for row in furthest if row is not best]
    for row in rivals:
        test = row["against_winner"] = comparison.paired_test(own, evidence[row["name"]], len(rivals))
        if key == "val_top1":
            hits = (comparison.mean_hits(results[each["name"]], test["images"]) for each in (best, row))
            test["only_winner_right"], test["only_this_right"] = comparison.only_right(*hits)
    tied = [row for row in rivals if row["against_winner"]["tied"]]
    cheaper = sorted((r for r in tied if r["multiply_adds"] < best["multiply_adds"]), key=lambda r: r["multiply_adds"])
    comparable = [evidence[row["name"]] for row in furthest if row["val_images"] >= best["val_images"]]
    verdict = {
        "reason": _reason(best, rivals, len(scored), key),
        "tied_with": [row["name"] for row in tied],
        "cheaper_and_as_good": [row["name"] for row in cheaper],
        "picked_from": len(scored),
        f"corrected_{key.removeprefix('val_').replace('top1', 'accuracy')}": comparison.corrected(comparable)
        if len(comparable) > 1
        else None,
    }

    notes = [_tie_note(best, tied, cheaper)] if tied else []
    if len({row["pretrained"] for row in scored}) > 1:
        scratch = _names([row for row in scored if not row["pretrained"]])
        notes.append(f"{scratch} trained from scratch, against pretrained networks.")
    if store.read().deadline and unfinished:
        notes.append("Not every point was tried to its end within the time budget.")
    return {"trials": rows, "best": best | verdict, "notes": notes}


def _choose(furthest: Sequence[Row], evidence: dict[str, Any], key: str) -> Row:
    """Scores on different images don't compare, so the best of each kind meet on the images that they share."""
    seeds = len(furthest[0][f"{key}_by_seed"])
    leaders = {row["val_images"]: row for row in reversed(furthest) if len(row[f"{key}_by_seed"]) == seeds}
    finalists = [leaders[count] for count in sorted(leaders, reverse=True)]
    return finalists[int(np.argmax(comparison.shared_scores([evidence[row["name"]] for row in finalists])))]


def _reason(best: Row, rivals: Sequence[Row], scored: int, key: str) -> str:
    name, seeds = best["name"], len(best[f"{key}_by_seed"])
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
        sentences.append(f"{name} ties with {_names(equal)} at {best[key]:.1%} on {images}, and wins because it {why}.")
    elif alike:
        second = alike[0]
        sentences.append(
            f"{name} scores highest on {images}: {best[key]:.1%} against {second[key]:.1%} for {second['name']}."
        )
    elif not peers:
        sentences.append(f"{name} is the only trial that was scored on {seeds} seeds.")
    if other := next((row for row in peers if row not in alike), None):
        test = other["against_winner"]
        lead = (
            f"On the {test['images']:,} that they share, {name} leads by {100 * abs(test['difference']):.1f} points."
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
    return ", ".join(row["name"] for row in rows[:NAMED]) + (f" and {len(rows) - NAMED} more" if rows[NAMED:] else "")
