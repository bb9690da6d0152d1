"""Scores as the commands print them."""

from collections.abc import Mapping
from typing import Any

from distrib import console
from distrib.evaluation.baselines import BUY_AGAIN, POPULAR
from distrib.evaluation.metrics import NEXT_ITEM_K, PREFERENCE_K
from distrib.evaluation.results import Results
from distrib.evaluation.visit_scores import MODEL, RIVALS
from distrib.evaluation.visits import ROWS_SHOWN

_TITLES = {"recall": "Recall", "precision": "Precision", "ndcg": "NDCG"}
_NEXT_ITEM_TITLES = {"hit_ratio": "Hit rate", "mrr": "MRR", "ndcg": "NDCG"}
_LEGEND = "The interval is NDCG's, at 95% over users. Returning and New give it for users with and without a history."


def describe_splits(results: Results, name: str, k: int) -> str:
    """A row for each held-out split and ranking."""
    if POPULAR not in results:
        return "No rows were held out, so there is nothing to score."
    rankings = {f"{name} {mode}": splits for mode, splits in results.get("modes", {}).items()} or {name: results}
    baselines = {baseline: results[baseline] for baseline in (POPULAR, BUY_AGAIN) if baseline in results}
    rows: dict[str, Results] = {}
    notes = []
    for split in results[POPULAR]:
        rows |= {f"{split}: {label}": splits[split] for label, splits in (rankings | baselines).items()}
        rivals = {baseline: splits[split] for baseline, splits in baselines.items()}
        notes += _notes(split, results[split], rivals, name, k)
    visits = [_describe_visits(split, scores, name, k) for split, scores in results.get("visits", {}).items()]
    return "\n".join([table(rows, k), _LEGEND, *notes, *visits])


def _describe_visits(split: str, scores: Results, name: str, k: int) -> str:
    rows = {f"visits: {name}": scores[MODEL]} | {f"visits: {each}": scores[each] for each in RIVALS if each in scores}
    legend = (
        f"In a visit, a user is shown up to {ROWS_SHOWN} of their first rows of {split}, and is scored on the rest."
    )
    return f"\n{table(rows, k)}\n{legend}"


def describe_before(before: Results, k: int) -> str:
    """The old model comes first."""
    (name, own), *rivals = before.items()
    if not own["users"]:
        return "No user has a liked, unseen item among the new rows, so there is nothing to score."
    rows = {f"before: {label}": scores for label, scores in before.items()}
    return "\n".join([table(rows, k), _LEGEND, *_notes("the new period", own, dict(rivals), name, k)])


def describe_lift(lift: Mapping[str, Any]) -> str:
    if lift["value"] is None:
        return f"unknown, as {lift['baseline']} has no hit"
    reach = "{:+.1%} to {:+.1%}".format(*lift["interval"]) if lift["interval"] else "too few hits for an interval"
    return f"{lift['value']:+.1%} over {lift['baseline']} ({reach})"


def table(rows: Mapping[str, Results], k: int) -> str:
    """Without the columns that apply to no row."""
    cells = [_cells(scores, k) for scores in rows.values()]
    header = [title for title in max(cells, key=len) if any(row.get(title, "-") != "-" for row in cells)]
    lines = [[label, *(row.get(title, "-") for title in header)] for label, row in zip(rows, cells, strict=True)]
    return console.table(["", *header], lines)


def _cells(scores: Results, k: int) -> dict[str, str]:
    def number(key: str, within: str | None = None) -> str:
        value = (scores.get(within, {}) if within else scores).get(key)
        return "-" if value is None else f"{value:.4f}"

    ndcg = f"ndcg@{k}"
    interval = scores.get("intervals", {}).get(ndcg)
    # With one item to find, recall and precision only repeat the hit rate.
    is_next_item = f"mrr@{k}" in scores
    titles = _NEXT_ITEM_TITLES if is_next_item else _TITLES
    lengths = dict.fromkeys([NEXT_ITEM_K, k] if is_next_item else [k])
    return {
        "Users": f"{scores['users']:,}",
        **{f"{title}@{length}": number(f"{key}@{length}") for length in lengths for key, title in titles.items()},
        "Interval": "{:.4f}–{:.4f}".format(*interval) if interval else "-",
        "Returning": number(ndcg, "warm"),
        "New": number(ndcg, "cold"),
        "Recall of new items": number(f"new_recall@{k}"),
        "Of repeats": number(f"repeat_recall@{k}"),
        f"Preference P@{PREFERENCE_K}": number(f"preference_precision@{PREFERENCE_K}"),
    }


def _notes(split: str, scores: Results, rivals: Mapping[str, Results], name: str, k: int) -> list[str]:
    metric = f"ndcg@{k}"
    notes = [
        f"{rival} wins on {split}: NDCG@{k} {theirs[metric]:.4f} against {name}'s {scores[metric]:.4f}."
        for rival, theirs in rivals.items()
        if theirs.get(metric, 0) > scores.get(metric, 0) + 1e-12
    ]
    if scores.get("stale"):
        notes.append(f"The score on {split} is stale: the model has not learnt the latest rows before it.")
    if "sampled_from" in scores:
        notes.append(
            f"The score on {split} is for a sample of its {scores['sampled_from']:,} users; `evaluate` covers all."
        )
    if scores["dropped_repeats"]:
        notes.append(f"The score on {split} leaves out {scores['dropped_repeats']:,} pairs that the user already had.")
    if (share := scores.get("unrankable_share", 0)) >= 0.001:
        notes.append(f"{share:.1%} of what users chose in {split} was unknown before it, and counts as missed.")
    return notes
